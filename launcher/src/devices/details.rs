//! What NVML says of the driver and of each card's link, heat and power. A figure that a card does
//! not have is `None`.

use std::time::Duration;
use std::{fmt, fs, thread};

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{ComputeMode, TemperatureSensor};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use serde::Serialize;

use super::card::MIB;
use super::numa::{NumaNode, numa_node};
use super::nvml::{DriverError, LIBRARY, LISTING_TIMEOUT, explain, open};
use super::timeout::with_timeout;
use super::topology::{self, Link};

/// A card may report a slowdown for a moment as it changes its clocks.
const THROTTLE_RECHECK_DELAY: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct Inspection {
    pub driver: Driver,
    /// The cards come in the order that was asked for.
    pub cards: Vec<CardDetails>,
    pub links: Vec<Link>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Driver {
    pub version: Option<String>,
    /// The newest CUDA that the driver supports, as major and minor.
    pub cuda: Option<(i32, i32)>,
    /// The path of NVML's library.
    pub path: Option<String>,
    /// How many cards the driver lists, selected or not.
    pub cards: usize,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct CardDetails {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub free_mib: u64,
    pub total_mib: u64,
    /// Whether its compute mode admits only one process, or none.
    pub exclusive: bool,
    pub pcie: Option<Pcie>,
    /// The most that the card and its slot allow.
    pub pcie_max: Option<Pcie>,
    pub numa: Option<NumaNode>,
    pub load_percent: Option<u32>,
    pub celsius: Option<u32>,
    pub power_limit_w: Option<u32>,
    pub default_power_limit_w: Option<u32>,
    /// Why the card's clocks are throttled.
    pub slowdowns: Option<Vec<Slowdown>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Pcie {
    pub generation: u32,
    pub width: u32,
}

impl fmt::Display for Pcie {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.0 x{}", self.generation, self.width)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Slowdown {
    Idle,
    Heat,
    /// The power supply has asked the card to slow down.
    PowerBrake,
    /// Heat, the power brake or a surge. Newer cards also say which.
    Hardware,
    PowerLimit,
    ClockSetting,
}

/// Returns within 30 seconds even if the driver blocks.
pub fn inspect(uuids: Vec<String>) -> Result<Inspection, DriverError> {
    let inspected = with_timeout(LISTING_TIMEOUT, move || read(&open(LIBRARY.as_ref())?, &uuids));
    inspected
        .ok_or(DriverError::Blocked(LISTING_TIMEOUT))?
        .map_err(|error| DriverError::Broken(explain(&error)))
}

fn read(nvml: &Nvml, uuids: &[String]) -> Result<Inspection, NvmlError> {
    let uuid_at = |index| nvml.device_by_index(index).and_then(|device| device.uuid()).ok();
    let listed: Vec<_> = (0..nvml.device_count()?).map(uuid_at).collect();
    let (mut devices, mut cards) = (Vec::new(), Vec::new());
    for uuid in uuids {
        let index = listed.iter().position(|it| it.as_ref() == Some(uuid));
        let device = nvml.device_by_uuid(uuid.as_str())?;
        let index = index.ok_or(NvmlError::NotFound)? as u32;
        cards.push(read_card(&device, index, uuid)?);
        devices.push((index, device));
    }
    let driver = Driver {
        version: nvml.sys_driver_version().ok(),
        cuda: nvml.sys_cuda_driver_version().ok().map(|code| (code / 1000, code % 1000 / 10)),
        path: library_path(),
        cards: listed.len(),
    };
    Ok(Inspection { driver, cards, links: topology::links(nvml, &devices) })
}

/// Finds NVML's library among the mapped files, so it must be loaded.
fn library_path() -> Option<String> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains("/libnvidia-ml.so"))?;
    Some(line[line.find('/')?..].into())
}

fn read_card(device: &Device, index: u32, uuid: &str) -> Result<CardDetails, NvmlError> {
    let memory = device.memory_info()?;
    let pcie = |generation: Result<u32, _>, width: Result<u32, _>| {
        Some(Pcie { generation: generation.ok()?, width: width.ok()? })
            .filter(|pcie| pcie.generation > 0 && pcie.width > 0)
    };
    let watts = |milliwatts: Result<u32, _>| Some(milliwatts.ok()? / 1000);
    Ok(CardDetails {
        index,
        uuid: uuid.into(),
        name: device.name()?,
        free_mib: memory.free / MIB,
        total_mib: memory.total / MIB,
        exclusive: device.compute_mode().is_ok_and(|mode| mode != ComputeMode::Default),
        pcie: pcie(device.current_pcie_link_gen(), device.current_pcie_link_width()),
        pcie_max: pcie(device.max_pcie_link_gen(), device.max_pcie_link_width()),
        numa: numa_node(uuid),
        load_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
        celsius: device.temperature(TemperatureSensor::Gpu).ok(),
        power_limit_w: watts(device.enforced_power_limit()),
        default_power_limit_w: watts(device.power_management_limit_default()),
        slowdowns: slowdowns(device),
    })
}

fn slowdowns(device: &Device) -> Option<Vec<Slowdown>> {
    use ThrottleReasons as Bits;
    let mut reasons = device.current_throttle_reasons().ok()?;
    if reasons.contains(Bits::HW_SLOWDOWN) {
        thread::sleep(THROTTLE_RECHECK_DELAY);
        reasons = device.current_throttle_reasons().ok()?;
    }
    let meanings = [
        (Bits::GPU_IDLE, Slowdown::Idle),
        (Bits::SW_THERMAL_SLOWDOWN | Bits::HW_THERMAL_SLOWDOWN, Slowdown::Heat),
        (Bits::HW_POWER_BRAKE_SLOWDOWN, Slowdown::PowerBrake),
        (Bits::HW_SLOWDOWN, Slowdown::Hardware),
        (Bits::SW_POWER_CAP, Slowdown::PowerLimit),
        (Bits::APPLICATIONS_CLOCKS_SETTING, Slowdown::ClockSetting),
    ];
    let held = meanings.into_iter().filter(|(bits, _)| reasons.intersects(*bits));
    Some(held.map(|(_, slowdown)| slowdown).collect())
}
