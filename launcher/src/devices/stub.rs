//! A stand-in for NVML's library, which acts out a script.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::nvml::LIBRARY;

pub struct Stub(pub tempfile::TempDir);

impl Stub {
    pub fn new() -> Stub {
        let stub = Stub(tempfile::tempdir().unwrap());
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/nvml_stub.c");
        let script = format!("-DDEFAULT_SCRIPT=\"{}/script\"", stub.0.path().display());
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", &script, source, "-o"]).arg(stub.0.path().join(LIBRARY));
        assert!(cc.status().unwrap().success());
        stub
    }

    pub fn playing(&self, script: &str) -> PathBuf {
        // By a rename, since another thread may be reading it.
        fs::write(self.0.path().join("draft"), script).unwrap();
        fs::rename(self.0.path().join("draft"), self.0.path().join("script")).unwrap();
        self.0.path().join(LIBRARY)
    }
}
