//! A stub of NVML's library for tests, whose answers come from a script.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::nvml::LIBRARY;

pub struct NvmlStub(pub tempfile::TempDir);

impl NvmlStub {
    pub fn new() -> NvmlStub {
        let stub = NvmlStub(tempfile::tempdir().unwrap());
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/nvml_stub.c");
        let script = format!("-DDEFAULT_SCRIPT=\"{}/script\"", stub.0.path().display());
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", &script, source, "-o"]).arg(stub.0.path().join(LIBRARY));
        assert!(cc.status().unwrap().success());
        stub
    }

    pub fn with_script(&self, script: &str) -> PathBuf {
        // The script is replaced by a rename, since another thread may be reading it.
        fs::write(self.0.path().join("script.tmp"), script).unwrap();
        fs::rename(self.0.path().join("script.tmp"), self.0.path().join("script")).unwrap();
        self.0.path().join(LIBRARY)
    }
}
