//! Copying and joining tensors, without waiting for the device.

use tch::Tensor;

use crate::error::Result;

pub fn copy_of(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_to_device_(tensor.device(), tensor.kind(), true, true)?)
}

/// The rows of all parts. One part is not copied.
pub fn stack(mut parts: Vec<Tensor>) -> Result<Option<Tensor>> {
    Ok(if parts.len() > 1 { Some(Tensor::f_cat(&parts, 0)?) } else { parts.pop() })
}
