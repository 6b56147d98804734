//! Why no devices could be selected.

use std::path::PathBuf;

use super::nvml::DriverError;
use super::smi_csv::CsvError;
use super::visibility::ListError;
use crate::util::units::count;

#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    #[error(
        "{wanted_by} needs a GPU, but there is no NVIDIA driver (libnvidia-ml.so.1 was not \
         found); install one, start a container with `--gpus all`, or use --device cpu"
    )]
    NoDriver { wanted_by: &'static str },
    #[error("{0} (--device cpu runs without GPUs)")]
    Driver(DriverError),
    #[error("cannot read the GPU list {}: {problem}", path.display())]
    File { path: PathBuf, problem: CsvError },
    #[error("CUDA_VISIBLE_DEVICES {0}")]
    VisibleDevices(ListError),
    #[error("--gpus {0}")]
    Gpus(ListError),
    #[error("GPU {index} is unusable: {fault}; --gpus can leave it out")]
    Faulty { index: u32, fault: String },
    #[error("no GPU can be used ({0}); --device cpu runs without GPUs")]
    NoneUsable(String),
    #[error(
        "--ranks {ranks} needs {ranks} GPUs of one model, but the selection has {}; lower it, \
         or add --share-gpu to test several ranks on one card",
        count(*selected, "GPU")
    )]
    TooFewCards { ranks: usize, selected: usize },
    #[error("{0} is about GPUs and cannot be combined with --device cpu")]
    NotForCpu(&'static str),
}
