//! The cards of this machine, through NVML.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::card::{Card, CardState, MIB};
use super::numa;
use super::timeout::with_timeout;

pub(super) const LIBRARY: &str = "libnvidia-ml.so.1";
/// Without persistence mode the driver takes a second or two to wake each card.
pub(super) const LISTING_TIMEOUT: Duration = Duration::from_secs(30);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    #[error("the NVIDIA driver is installed but unusable: {0}")]
    Broken(String),
    #[error(
        "the NVIDIA driver did not answer within {} s; look for an Xid error in `dmesg`, and \
         reboot if nvidia-smi hangs too", .0.as_secs()
    )]
    Blocked(Duration),
    #[error(
        "/dev/nvidiactl exists but {LIBRARY} is missing; install the driver's utilities, or give \
         the container NVIDIA_DRIVER_CAPABILITIES=compute,utility"
    )]
    LibraryMissing,
    #[error("the NVIDIA driver finds no GPU; check with nvidia-smi")]
    NoCards,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum CardHealth {
    Present {
        free_bytes: u64,
    },
    /// The card is gone until a reset or a reboot.
    Lost(String),
    /// NVML gave no answer, which says nothing about ranks that already hold the card.
    Unknown(String),
}

/// Every card in `nvidia-smi`'s order, or `None` where there is no driver at all.
pub(super) fn list_cards() -> Result<Option<Vec<Card>>, DriverError> {
    match list_with_library(LIBRARY.into(), LISTING_TIMEOUT)? {
        None if Path::new("/dev/nvidiactl").exists() => Err(DriverError::LibraryMissing),
        cards => Ok(cards),
    }
}

/// Checks one card's health. Returns within three seconds even if the driver blocks.
pub fn probe_card(uuid: &str) -> CardHealth {
    probe_with_library(LIBRARY.into(), uuid.into(), PROBE_TIMEOUT)
}

fn list_with_library(
    library: PathBuf,
    timeout: Duration,
) -> Result<Option<Vec<Card>>, DriverError> {
    let list = move || {
        let nvml = match open(library.as_os_str()) {
            Err(error) if is_absent(&error, &library) => return Ok(None),
            opened => opened?,
        };
        Ok(Some((0..nvml.device_count()?).map(|index| read_card(&nvml, index)).collect::<Vec<_>>()))
    };
    match with_timeout(timeout, list).ok_or(DriverError::Blocked(timeout))? {
        Ok(Some(cards)) if cards.is_empty() => Err(DriverError::NoCards),
        listed => listed.map_err(|error| DriverError::Broken(explain(&error))),
    }
}

fn probe_with_library(library: PathBuf, uuid: String, timeout: Duration) -> CardHealth {
    let probe = move || {
        let nvml = match open(library.as_os_str()) {
            Ok(nvml) => nvml,
            Err(error) => return CardHealth::Unknown(explain(&error)),
        };
        match nvml.device_by_uuid(uuid).and_then(|device| device.memory_info()) {
            Ok(memory) => CardHealth::Present { free_bytes: memory.free },
            Err(NvmlError::NotFound) => CardHealth::Lost("the driver no longer lists it".into()),
            Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => {
                CardHealth::Lost(explain(&error))
            }
            Err(error) => CardHealth::Unknown(explain(&error)),
        }
    };
    with_timeout(timeout, probe)
        .unwrap_or_else(|| CardHealth::Unknown(DriverError::Blocked(timeout).to_string()))
}

pub(super) fn open(library: &OsStr) -> Result<Nvml, NvmlError> {
    Nvml::builder().lib_path(library).init()
}

/// The loader tells a missing library from a damaged one only in its message.
fn is_absent(error: &NvmlError, library: &Path) -> bool {
    let missing = format!("{}: cannot open shared object file: No such file", library.display());
    matches!(error, NvmlError::LibloadingError(cause) if cause.to_string().contains(&missing))
}

/// A card that fails stays in the list, so that it can be left out and the rest used.
fn read_card(nvml: &Nvml, index: u32) -> Card {
    let mut card = Card {
        index,
        uuid: String::new(),
        name: "unknown".into(),
        total_mib: 0,
        free_mib: 0,
        architecture: None,
        state: CardState::Usable,
    };
    if let Err(error) = fill_in(nvml, &mut card) {
        card.state = CardState::Faulty(explain(&error));
    }
    card
}

fn fill_in(nvml: &Nvml, card: &mut Card) -> Result<(), NvmlError> {
    let device = nvml.device_by_index(card.index)?;
    card.uuid = device.uuid()?;
    card.name = device.name()?;
    if device.mig_mode().is_ok_and(|mode| mode.current != 0) {
        // Reading such a card's memory takes privileges.
        card.state = CardState::Partitioned;
        return Ok(());
    }
    let memory = device.memory_info()?;
    (card.total_mib, card.free_mib) = (memory.total / MIB, memory.free / MIB);
    let capability = device.cuda_compute_capability().ok();
    card.architecture = capability.map(|it| (it.major * 10 + it.minor) as u32);
    numa::record(&card.uuid, &device);
    Ok(())
}

pub(super) fn explain(error: &NvmlError) -> String {
    let known = match error {
        NvmlError::DriverNotLoaded => {
            "its kernel module is not loaded; run `sudo modprobe nvidia`, or reboot"
        }
        NvmlError::LibRmVersionMismatch => {
            "its library and kernel module have different versions; reboot to finish the upgrade"
        }
        NvmlError::GpuLost => "the card has fallen off the bus; reboot the machine",
        NvmlError::ResetRequired => "the card needs a reset; run `nvidia-smi -r`, or reboot",
        NvmlError::NoPermission => {
            "this user may not open /dev/nvidia*; check their group and mode"
        }
        NvmlError::OperatingSystem => "a cgroup blocks access; give this container or job the card",
        NvmlError::InsufficientPower => "a power cable is not attached",
        NvmlError::Unknown => {
            "NVML reports an unknown error; a container that has lost its GPUs must be recreated"
        }
        NvmlError::LibloadingError(cause) => return format!("{cause}; reinstall the driver"),
        NvmlError::FailedToLoadSymbol(cause) => {
            return format!("it is too old ({cause}); upgrade it");
        }
        other => return other.to_string(),
    };
    known.into()
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;
    use std::fs;

    use super::*;
    use crate::devices::cuda_order;
    use crate::devices::stub::NvmlStub;

    const LONG_TIMEOUT: Duration = Duration::from_secs(60);

    #[test]
    fn cards_are_listed_with_their_state() {
        let stub = NvmlStub::new();
        let library = stub.with_script(
            "card GPU-a ok 24564 21000 NVIDIA GeForce RTX 4090\ncapability GPU-a 8 9\n\
             card GPU-b lost 1 1 A\ncard GPU-c mig 1 1 NVIDIA H100\n",
        );
        let cards = list_with_library(library, LONG_TIMEOUT).unwrap().unwrap();
        let expected = Card {
            index: 0,
            uuid: "GPU-a".into(),
            name: "NVIDIA GeForce RTX 4090".into(),
            total_mib: 24564,
            free_mib: 21000,
            architecture: Some(89),
            state: CardState::Usable,
        };
        assert_eq!(cards[0], expected);
        assert!(matches!(&cards[1].state, CardState::Faulty(why) if why.contains("off the bus")));
        assert_eq!(cards[2].state, CardState::Partitioned);
    }

    #[test]
    fn only_a_missing_library_means_no_driver() {
        let stub = NvmlStub::new();
        let other = stub.0.path().join("other.so");
        assert_eq!(list_with_library(other.clone(), LONG_TIMEOUT).unwrap(), None);
        fs::write(&other, "").unwrap();
        assert!(
            list_with_library(other, LONG_TIMEOUT).unwrap_err().to_string().contains("reinstall")
        );

        for (script, cause) in [
            ("init not-loaded", "not loaded"),
            ("init mismatch", "different versions"),
            ("init no-permission", "may not open"),
            ("init unknown", "recreated"),
            ("", "finds no GPU"),
        ] {
            let error =
                list_with_library(stub.with_script(script), LONG_TIMEOUT).unwrap_err().to_string();
            assert!(error.contains(cause), "{script}: {error}");
        }
    }

    #[test]
    fn a_probe_tells_a_lost_card_from_lost_telemetry() {
        let stub = NvmlStub::new();
        let probe =
            |script| probe_with_library(stub.with_script(script), "GPU-a".into(), LONG_TIMEOUT);
        assert_eq!(probe("card GPU-a ok 9 5 A"), CardHealth::Present { free_bytes: 5 * MIB });
        for script in ["card GPU-a lost 9 5 A", "card GPU-a reset 9 5 A", "card GPU-b ok 9 5 A"] {
            assert!(matches!(probe(script), CardHealth::Lost(_)), "{script}");
        }
        for script in ["card GPU-a unknown 9 5 A", "init unknown"] {
            assert!(matches!(probe(script), CardHealth::Unknown(_)), "{script}");
        }
    }

    #[test]
    fn a_blocked_driver_times_out() {
        let stub = NvmlStub::new();
        let library = stub.with_script("card GPU-a block 9 5 A");
        let brief = Duration::from_millis(200);
        assert!(matches!(list_with_library(library.clone(), brief), Err(DriverError::Blocked(_))));
        assert!(matches!(
            probe_with_library(library, "GPU-a".into(), brief),
            CardHealth::Unknown(_)
        ));
    }

    #[test]
    fn cuda_formats_uuids_as_nvml_does() {
        let uuids = [
            "GPU-0f3c5a10-1b2c-4d5e-8f60-0123456789ab",
            "GPU-ffffffff-0000-0000-0000-000000000001",
        ];
        let stub = NvmlStub::new();
        let library = stub.with_script(&format!("cuda {}\ncuda {}\n", uuids[0], uuids[1]));
        let library = CString::new(library.to_str().unwrap()).unwrap();
        assert_eq!(cuda_order::enumerate(&library).unwrap(), uuids);
    }
}
