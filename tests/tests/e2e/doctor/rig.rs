//! A folder with stubs of NVML and CUDA, and a rank program that needs no card.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crynux_tests::injection::{CARDS_FILE, Injection, SCRIPT_FILE};
use crynux_tests::{Launch, build_library, rank_program, workspace};
use serde_json::Value;
use tempfile::TempDir;

/// For tests that wait out a hang. A stand-in has four times this long to start.
pub const SHORT_TIMEOUT: &str = "2";

pub struct Rig(TempDir);

impl Rig {
    /// Its cards are `GPU-a`, `GPU-b` and so on, and `more` is added to the stubs' script.
    pub fn new(cards: usize, more: &str, injections: &[Injection]) -> Self {
        let rig = Self(tempfile::tempdir().unwrap());
        for (source, library) in
            [("nvml_stub.c", "libnvidia-ml.so.1"), ("cuda_stub.c", "libcuda.so")]
        {
            build_library(source, &rig.path(library));
        }
        for (target, link) in [
            (workspace().join("tests/tests/e2e/doctor/rank.sh"), "rank"),
            (rank_program(), "real-rank"),
            (env!("CARGO_BIN_EXE_stand-in-rank").into(), "stand-in"),
        ] {
            symlink(target, rig.path(link)).unwrap();
        }
        let card = |id| format!("card GPU-{id} ok 24000 23000 NVIDIA Fake\ncuda GPU-{id}\n");
        let cards: String = ('a'..).take(cards).map(card).collect();
        fs::write(rig.path(CARDS_FILE), format!("{cards}{more}\n")).unwrap();
        fs::write(rig.path(SCRIPT_FILE), serde_json::to_string(injections).unwrap()).unwrap();
        rig
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn on_stubs(&self, launch: Launch) -> Launch {
        let launch = launch.env("LD_LIBRARY_PATH", self.0.path()).env("NCCL_P2P_DISABLE", "0");
        launch.env("NVML_STUB_SCRIPT", self.path(CARDS_FILE))
    }

    pub fn doctor(&self) -> Launch {
        self.on_stubs(Launch::new("doctor")).option("--rank-program", self.path("rank"))
    }
}

/// The report of a machine on which tasks cannot run.
#[track_caller]
pub fn refusal(doctor: Launch) -> Value {
    let finished = doctor.arg("--json").finish();
    assert_eq!(finished.status.code(), Some(1), "{finished:?}");
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    assert_eq!(report["ok"], false);
    report
}

/// One key of each item of a list.
pub fn column(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

#[track_caller]
pub fn assert_finding(report: &Value, level: &str, problem: &str, fix: &str) {
    let says = |text: &Value, words| text.as_str().unwrap().contains(words);
    let is_it =
        |it: &Value| it["level"] == level && says(&it["problem"], problem) && says(&it["fix"], fix);
    assert!(report["findings"].as_array().unwrap().iter().any(is_it), "{report:#}");
}
