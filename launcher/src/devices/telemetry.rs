//! The cards' live figures. One thread asks NVML, so a hung driver blocks only that thread and
//! never a reader.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::error::NvmlError;
use serde::Serialize;

use super::nvml::{DriverError, LIBRARY, explain, open};

const INTERVAL: Duration = Duration::from_secs(1);
/// A reading older than this is withheld.
const MAX_AGE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Reading {
    pub used_bytes: u64,
    pub total_bytes: u64,
    /// `None` where the card has no such sensor.
    pub load_percent: Option<u32>,
    pub celsius: Option<u32>,
}

/// Each card's last reading and its time, by UUID.
type Latest = Mutex<BTreeMap<String, (Instant, Result<Reading, String>)>>;

/// Dropping this ends the sampling thread.
pub struct Telemetry {
    latest: Arc<Latest>,
    max_age: Duration,
}

impl Telemetry {
    pub fn start(uuids: Vec<String>) -> Self {
        Self::with_library(LIBRARY.into(), uuids, INTERVAL, MAX_AGE)
    }

    fn with_library(
        library: PathBuf,
        uuids: Vec<String>,
        interval: Duration,
        max_age: Duration,
    ) -> Self {
        let unread = |uuid: &String| (uuid.clone(), (Instant::now(), Err("not read yet".into())));
        let latest = Arc::new(Mutex::new(uuids.iter().map(unread).collect()));
        if !uuids.is_empty() {
            let latest = Arc::downgrade(&latest);
            thread::spawn(move || sample(&library, &uuids, interval, &latest));
        }
        Self { latest, max_age }
    }

    /// The latest figures, or why there are none. It never waits for the driver.
    pub fn read(&self, uuid: &str) -> Result<Reading, String> {
        match self.latest.lock().unwrap_or_else(PoisonError::into_inner).get(uuid) {
            Some((taken, reading)) if taken.elapsed() <= self.max_age => reading.clone(),
            Some(_) => Err(DriverError::Blocked(self.max_age).to_string()),
            None => Err("NVML cannot name this card".into()),
        }
    }
}

fn sample(library: &Path, uuids: &[String], interval: Duration, latest: &Weak<Latest>) {
    let mut session = None;
    loop {
        let nvml = session.take().map_or_else(|| open(library.as_os_str()), Ok);
        let mut has_answered = false;
        for uuid in uuids {
            let reading = (nvml.as_ref().map_err(explain))
                .and_then(|nvml| read_card(nvml, uuid).map_err(|error| explain(&error)));
            has_answered |= reading.is_ok();
            let Some(latest) = latest.upgrade() else { return };
            let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
            latest.insert(uuid.clone(), (Instant::now(), reading));
        }
        // A session that reaches no card may have outlived its driver.
        session = nvml.ok().filter(|_| has_answered);
        thread::sleep(interval);
    }
}

fn read_card(nvml: &Nvml, uuid: &str) -> Result<Reading, NvmlError> {
    let device = nvml.device_by_uuid(uuid)?;
    let memory = device.memory_info()?;
    Ok(Reading {
        used_bytes: memory.used,
        total_bytes: memory.total,
        load_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
        celsius: device.temperature(TemperatureSensor::Gpu).ok(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::devices::card::MIB;
    use crate::devices::stub::NvmlStub;

    #[test]
    fn readings_follow_the_card_until_the_driver_blocks() {
        let stub = NvmlStub::new();
        let library = stub.with_script("init not-loaded");
        let (interval, max_age) = (Duration::from_millis(5), Duration::from_millis(300));
        let telemetry = Telemetry::with_library(library, vec!["GPU-a".into()], interval, max_age);
        let becomes = |script: &str, expected: Result<Reading, &str>| {
            stub.with_script(script);
            let start = Instant::now();
            loop {
                match (telemetry.read("GPU-a"), expected) {
                    (Ok(reading), Ok(expected)) if reading == expected => return,
                    (Err(why), Err(cause)) if why.contains(cause) => return,
                    (other, _) => assert!(start.elapsed().as_secs() < 60, "{script}: {other:?}"),
                }
                thread::sleep(interval);
            }
        };
        let bare = Reading {
            used_bytes: 4 * MIB,
            total_bytes: 9 * MIB,
            load_percent: None,
            celsius: None,
        };
        let busy = Reading { load_percent: Some(97), celsius: Some(71), ..bare };

        becomes("init not-loaded", Err("not loaded"));
        becomes("card GPU-a ok 9 5 A", Ok(bare));
        becomes("card GPU-a lost 9 5 A", Err("off the bus"));
        becomes("card GPU-a ok 9 5 A\nsensors GPU-a 97 71", Ok(busy));
        becomes("card GPU-a block 9 5 A", Err("did not answer"));
    }
}
