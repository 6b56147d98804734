//! The software that ranks run on, identified without starting one.

use std::env;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use crynux_protocol::bitsandbytes::{self, MissingLibrary};
use nvml_wrapper::Nvml;

use crate::crynux::task::{ModelKey, TaskError};
use crate::devices::Machine;
use crate::engine::EngineOptions;
use crate::util::digests::{self, FileCache, UnreadableFile};
use crate::util::secrets::withhold_secrets;

const LIBRARIES: [&str; 6] = ["libtorch", "libc10", "libcu", "libnccl", "libnv", "libgomp"];
/// Variables that choose kernels, or the order of a sum across cards.
const VARIABLES: [&str; 7] =
    ["NCCL_", "CUBLAS", "CUDNN_", "TORCH_", "NVIDIA_TF32_", "ATEN_", "MKL_CBWR"];
/// The variables among those that only choose what is logged or where.
const HARMLESS: [&str; 4] = ["NCCL_DEBUG", "TORCH_CPP_LOG", "TORCH_HOME", "TORCH_SHOW_"];

/// Identifies both programs. The launcher is the one that is running, even if its file has been
/// replaced.
pub(super) fn build(rank_program: &Path) -> Result<String, UnreadableFile> {
    let launcher = digests::of_contents(Path::new("/proc/self/exe"))?;
    let rank = digests::of_contents(rank_program)?;
    Ok(format!("{} ({launcher}, {rank})", env!("CARGO_PKG_VERSION")))
}

/// libtorch and NVIDIA's libraries, as the loader finds them.
pub struct Libtorch(Vec<PathBuf>);

impl Libtorch {
    pub fn loaded_by(rank_program: &Path) -> Result<Self, UnreadableFile> {
        static LINKED: FileCache<Vec<PathBuf>> = FileCache::new();
        let list = || {
            // As `ldd` does: the loader lists what it finds, and runs nothing.
            let mut loader = Command::new(rank_program);
            withhold_secrets(&mut loader).env("LD_TRACE_LOADED_OBJECTS", "1").stdin(Stdio::null());
            Ok(torch_libraries(&String::from_utf8_lossy(&loader.output()?.stdout)))
        };
        LINKED.get(rank_program, list).map(Self)
    }

    /// The wheel's `torch` folder.
    pub fn folder(&self) -> Option<&Path> {
        self.0.iter().find(|library| library.ends_with("libtorch_cpu.so"))?.parent()?.parent()
    }

    /// Such as `2.12.0+cu130`.
    pub fn version(&self) -> String {
        let source = self.folder().and_then(|it| fs::read_to_string(it.join("version.py")).ok());
        let source = source.unwrap_or_default();
        let version = source.lines().find_map(|line| line.strip_prefix("__version__ = "));
        version.map_or("unknown", |quoted| quoted.trim_matches(['\'', '"'])).into()
    }

    fn find_bitsandbytes(&self, machine: &Machine) -> Result<PathBuf, MissingLibrary> {
        bitsandbytes::find(self.folder().unwrap_or(Path::new("torch")), machine.is_cuda())
    }

    /// Identifies the library that ranks load for a quantised task.
    pub(super) fn bitsandbytes(&self, machine: &Machine) -> Result<String, UnreadableFile> {
        let missing = |why| UnreadableFile::at(Path::new("bitsandbytes"))(io::Error::other(why));
        let digest = digests::of_contents(&self.find_bitsandbytes(machine).map_err(missing)?)?;
        Ok(format!("bitsandbytes {} ({digest})", bitsandbytes::VERSION))
    }

    pub(super) fn identity(&self) -> Result<String, UnreadableFile> {
        Ok(format!("{} ({})", self.version(), digests::of_all(&self.0, digests::of_head)?))
    }
}

/// Refuses a quantised model whose library the ranks would not find, before any of it is fetched.
pub fn check_libraries(
    key: &ModelKey,
    machine: &Machine,
    engine: &EngineOptions,
) -> Result<(), TaskError> {
    if key.quantization.is_none() {
        return Ok(());
    }
    let libtorch = Libtorch::loaded_by(&engine.rank_program.path());
    let found = libtorch
        .map_err(TaskError::execution)
        .and_then(|libtorch| libtorch.find_bitsandbytes(machine).map_err(TaskError::execution));
    found.map(drop).map_err(|error| error.summarised("the pinned bitsandbytes is not installed"))
}

fn torch_libraries(listing: &str) -> Vec<PathBuf> {
    let path = |line: &str| {
        let (name, rest) = line.trim().split_once(" => ")?;
        let (path, _address) = rest.rsplit_once(" (0x")?;
        LIBRARIES.iter().any(|start| name.starts_with(start)).then(|| PathBuf::from(path))
    };
    listing.lines().filter_map(path).collect()
}

pub(super) fn driver() -> Result<String, UnreadableFile> {
    // WSL has no kernel module to ask.
    static FROM_NVML: OnceLock<Option<String>> = OnceLock::new();
    let ask_nvml = || {
        let nvml = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().ok()?;
        nvml.sys_driver_version().ok()
    };
    let module = Path::new("/sys/module/nvidia/version");
    match fs::read_to_string(module) {
        Ok(version) => Ok(version.trim().into()),
        Err(cause) => {
            FROM_NVML.get_or_init(ask_nvml).clone().ok_or(UnreadableFile::at(module)(cause))
        }
    }
}

/// What the operator has told NCCL and the other libraries. Both sides inherit it.
pub(super) fn library_settings() -> Result<String, UnreadableFile> {
    let variables =
        env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let mut settings: Vec<_> = variables.filter(|variable| affects_results(variable)).collect();
    settings.sort();
    let named = env::var_os("NCCL_CONF_FILE").map(PathBuf::from);
    let personal = named.or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
    for file in personal.into_iter().chain(["/etc/nccl.conf".into()]).filter(|it| it.is_file()) {
        settings.push(format!("{} ({})", file.display(), digests::of_contents(&file)?));
    }
    Ok(if settings.is_empty() { "none".into() } else { settings.join(" ") })
}

fn affects_results(variable: &str) -> bool {
    let is_among = |starts: &[&str]| starts.iter().any(|start| variable.starts_with(start));
    is_among(&VARIABLES) && !is_among(&HARMLESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_torchs_libraries_are_taken_from_the_loaders_list() {
        let listing = "\tlinux-vdso.so.1 (0x7ffc)\n\tlibc.so.6 => /lib/libc.so.6 (0x7f10)\n\
            \tlibc10.so => /my (new) torch/lib/libc10.so (0x7f20)\n\tlibnccl.so.2 => not found\n";
        assert_eq!(torch_libraries(listing), [Path::new("/my (new) torch/lib/libc10.so")]);
    }
}
