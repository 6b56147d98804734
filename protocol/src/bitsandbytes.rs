//! Where bitsandbytes' library is. The launcher looks for it before a task, and a rank to load it.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// The one that stock 3.8.0 pins. Its Python code chooses among the library's kernels, and a rank
/// repeats the choices of this version.
pub const VERSION: &str = "0.50.2";
/// Names the package's folder, or the folder that holds it.
pub const VARIABLE: &str = "CRYNUX_LAUNCH_BITSANDBYTES";

#[derive(Debug, thiserror::Error)]
#[error(
    "quantised tasks need bitsandbytes {VERSION}, and {} {problem}; run `pip install --no-deps \
     --target FOLDER bitsandbytes=={VERSION}` and set {VARIABLE} to FOLDER",
    folder.display()
)]
pub struct MissingLibrary {
    folder: PathBuf,
    problem: String,
}

/// Looks where [`VARIABLE`] says, or else beside the `torch` folder, as in a node's installation.
pub fn find(torch: &Path, is_cuda: bool) -> Result<PathBuf, MissingLibrary> {
    let beside_torch = || torch.canonicalize().unwrap_or(torch.into()).with_file_name("");
    let named = env::var_os(VARIABLE).filter(|folder| !folder.is_empty());
    find_in(named.map_or_else(beside_torch, PathBuf::from), is_cuda)
}

fn find_in(folder: PathBuf, is_cuda: bool) -> Result<PathBuf, MissingLibrary> {
    let is_package = folder.ends_with("bitsandbytes") && folder.join("__init__.py").is_file();
    let package = if is_package { folder.clone() } else { folder.join("bitsandbytes") };
    let source = fs::read_to_string(package.join("__init__.py")).unwrap_or_default();
    let version = source.lines().find_map(|line| line.strip_prefix("__version__ = "));
    // libtorch's wheels are built for CUDA 13.0.
    let name = if is_cuda { "libbitsandbytes_cuda130.so" } else { "libbitsandbytes_cpu.so" };
    let problem = match version.map(|quoted| quoted.trim_matches(['"', '\''])) {
        Some(VERSION) if package.join(name).is_file() => return Ok(package.join(name)),
        Some(VERSION) => format!("lacks its {name}"),
        Some(other) => format!("has version {other:.40}"),
        None => "does not have it".into(),
    };
    Err(MissingLibrary { folder, problem })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pinned_version_is_taken_and_anything_else_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let package = folder.path().join("bitsandbytes");
        let problem = || find_in(folder.path().into(), true).unwrap_err().problem;
        assert_eq!(problem(), "does not have it");
        fs::create_dir(&package).unwrap();
        fs::write(package.join("__init__.py"), "__version__ = \"0.49.2\"\n").unwrap();
        assert_eq!(problem(), "has version 0.49.2");
        fs::write(package.join("__init__.py"), "import x\r\n__version__ = '0.50.2'\r\n").unwrap();
        assert_eq!(problem(), "lacks its libbitsandbytes_cuda130.so");

        let library = package.join("libbitsandbytes_cuda130.so");
        fs::write(&library, "").unwrap();
        for named in [folder.path(), &package] {
            assert_eq!(find_in(named.into(), true).unwrap(), library);
        }
    }
}
