//! The real rank's copies, through a stub of the CUDA driver.

use serde_json::json;

use super::rig::{Rig, SHORT_TIMEOUT, assert_finding, column};

#[test]
fn a_copy_that_goes_wrong_in_either_direction_is_found() {
    for (fault, problem) in [
        ("GPU-a GPU-b dropped", "changed 256 of 256 values in 1 KiB from the first card"),
        ("GPU-b GPU-a flipped", "changed 1 of 4194304 values in 16384 KiB from the second card"),
        ("GPU-b GPU-a error", "failed: CUDA error: an illegal memory access"),
        ("GPU-b GPU-a refused", "is advertised, but CUDA refuses it"),
    ] {
        let rig = Rig::new(2, &format!("pair GPU-a GPU-b 30 0 5\ncopy {fault}"), &[]);
        let report = rig.doctor().json();
        assert_eq!(report["pairs"][0]["advertised"], true);
        assert_finding(&report, "warning", problem, "IOMMU");
    }
}

#[test]
fn a_copy_that_hangs_is_killed_and_is_the_last() {
    let rig = Rig::new(3, "copy GPU-a GPU-b block", &[]);
    let report = rig.doctor().option("--step-timeout", SHORT_TIMEOUT).json();
    assert_eq!(column(&report["pairs"], "copy"), json!(["hung", "untested", "untested"]));
    assert_finding(&report, "warning", "GPUs 0 and 1 did not end", "NCCL_P2P_DISABLE=1");
}

#[test]
fn a_copy_whose_process_dies_is_a_finding() {
    let rig = Rig::new(2, "", &[]);
    std::fs::remove_file(rig.path("real-rank")).unwrap();
    let report = rig.doctor().json();
    assert_finding(&report, "warning", "its process exited with code 127", "NCCL_P2P_DISABLE=1");
}
