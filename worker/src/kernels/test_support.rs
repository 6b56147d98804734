//! What the tests of kernels share.

use crynux_protocol::message;
use tch::{Kind, Tensor};

use crate::device::Device;

/// RTX 3090 is 86, 4090 is 89 and 5090 is 120; A100 is 80, and H100 and H200 are 90.
pub const ARCHITECTURES: [u32; 5] = [80, 86, 89, 90, 120];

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
