//! What the tests of kernels share.

use crynux_protocol::message;
use tch::{Kind, Tensor};

use crate::device::Device;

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
