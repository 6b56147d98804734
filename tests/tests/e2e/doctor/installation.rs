//! The real rank on the CPU, and machines that lack a part.

use std::fs;
use std::path::Path;

use crynux_tests::Launch;
use serde_json::json;

use super::rig::{Rig, assert_finding, column, refusal};

#[test]
fn cpu_ranks_run_a_kernel_and_name_their_libtorch() {
    let report = Launch::new("doctor").on_cpu(2).json();
    assert_eq!(column(&report["ranks"], "kernel"), json!(["ran", "ran"]));
    assert_eq!(column(&report["libraries"], "name"), json!(["libtorch"]));
    let libtorch = &report["libraries"][0];
    assert!(libtorch["version"].as_str().unwrap().starts_with("2."), "{libtorch}");
    assert!(Path::new(libtorch["path"].as_str().unwrap()).is_file(), "{libtorch}");
    assert_eq!(report["findings"], json!([]));
}

#[test]
fn no_gpu_is_an_error_only_where_one_is_wanted() {
    let rig = Rig::new(1, "", &[]);
    let doctor = || rig.doctor().env("CUDA_VISIBLE_DEVICES", "");
    assert_finding(&doctor().json(), "note", "models run on the CPU", "to use GPUs");
    let report = refusal(doctor().option("--device", "cuda"));
    assert_finding(&report, "error", "hidden by CUDA_VISIBLE_DEVICES", "--device cpu");
}

#[test]
fn a_broken_driver_has_its_remedy_and_libtorch_is_still_checked() {
    for (script, problem, fix) in [
        ("init mismatch", "different versions", "reboot to finish the upgrade"),
        ("card GPU-z lost 1 1 A", "GPU 1 is unusable", "--gpus can leave it out"),
    ] {
        let rig = Rig::new(1, script, &[]);
        let report = refusal(rig.on_stubs(Launch::new("doctor")));
        assert_finding(&report, "error", problem, fix);
        assert_eq!(column(&report["libraries"], "name"), json!(["libtorch"]));
    }
}

#[test]
fn a_missing_rank_program_is_one_finding() {
    let rig = Rig::new(2, "", &[]);
    fs::remove_file(rig.path("rank")).unwrap();
    let report = refusal(rig.doctor());
    let problem = "GPU 0, GPU 1 and the CPU cannot be started";
    assert_finding(&report, "error", problem, "crynux-launch setup");
    assert_eq!(column(&report["cards"], "index"), json!([0, 1]));
}

#[test]
fn a_libtorch_that_does_not_load_is_not_laid_at_the_card() {
    let rig = Rig::new(1, "", &[]);
    fs::write(rig.path("libtorch_cpu.so"), "").unwrap();
    let report = refusal(rig.on_stubs(Launch::new("doctor")));
    assert_eq!(column(&report["findings"], "check"), json!(["kernel"]));
    assert_finding(&report, "error", "libtorch_cpu.so", "crynux-launch setup");
}
