//! Helpers for the tests of CUDA kernels.

use crynux_protocol::message;
use tch::{Kind, Tensor};

use super::{Build, Source};
use crate::device::Device;

/// RTX 3090 is 86, 4090 is 89 and 5090 is 120; A100 is 80, and H100 and H200 are 90.
pub const ARCHITECTURES: [u32; 5] = [80, 86, 89, 90, 120];
/// With the T4 and the RTX 20 series, for the kernels that also run outside `invariant`.
pub const WITH_TURING: [u32; 6] = [80, 86, 89, 90, 120, 75];

pub fn card() -> Device {
    // Opening it again would move the thread's tensor operations to another stream.
    thread_local!(static CARD: Device = Device::open(&message::Device::Cuda { uuid: String::new() }).unwrap().0);
    CARD.with(|card| *card)
}

#[track_caller]
pub fn assert_close(what: &str, actual: &Tensor, exact: &Tensor) {
    let error = ((wide(actual) - exact).norm() / exact.norm()).double_value(&[]);
    let bound = match actual.kind() {
        Kind::BFloat16 => 1e-2,
        Kind::Half => 1.5e-3,
        _ => 1e-5,
    };
    assert!(error < bound, "{what} in {:?} is off by {error}", actual.kind());
}

pub fn wide(tensor: &Tensor) -> Tensor {
    tensor.to_kind(Kind::Double)
}

/// Kernels are looked up by name, so a wrong name would otherwise show only on a card. Checks that
/// the name in each `.kernel("…")` call of `rust_source` is a kernel of one of `binaries`.
#[track_caller]
pub fn assert_kernels_exist(rust_source: &str, binaries: &[Vec<u8>]) {
    let calls = rust_source.split(".kernel(\"").skip(1);
    let names: Vec<_> = calls.filter_map(|call| call.split('"').next()).collect();
    assert!(!names.is_empty(), "the source looks up no kernel");
    for name in names {
        // Only a kernel has a section of constants, which holds its parameters.
        let section = format!(".nv.constant0.{name}\0");
        let mut windows = binaries.iter().flat_map(|binary| binary.windows(section.len()));
        assert!(windows.any(|bytes| bytes == section.as_bytes()), "no kernel is named {name}");
    }
}

/// Compiles for a card of that architecture, which needs no card.
#[track_caller]
pub fn assert_compiles(build: &Build, source: Source, architecture: u32) -> Vec<u8> {
    let binary = build.binary(source, architecture, None).unwrap_or_else(|error| panic!("{error}"));
    assert!(binary.starts_with(b"\x7fELF"));
    binary
}
