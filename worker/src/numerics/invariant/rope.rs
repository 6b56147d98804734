//! RoPE's frequencies, in one table that serves every job.

use crynux_protocol::description::Rope;
use tch::{Device, Tensor};

use crate::error::Result;
use crate::nn::Frequencies;

pub struct Rotation {
    /// `[3, pairs]` in float32: each pair's radians a position, the same for a job that is long,
    /// and the axis that it follows.
    pub table: Tensor,
    /// The factor on cosines and sines.
    pub amplitude: f64,
}

impl Rotation {
    pub fn new(rope: &Rope, device: Device) -> Result<Self> {
        let Frequencies { inverse, amplitude } = Frequencies::new(rope, false, Device::Cpu)?;
        let long = Frequencies::new(rope, true, Device::Cpu)?.inverse;
        let axis = |pair| f32::from(rope.axes.get(pair).copied().unwrap_or(0));
        let axes = Tensor::f_from_slice(&Vec::from_iter((0..inverse.numel()).map(axis)))?;
        Ok(Self { table: Tensor::f_stack(&[inverse, long, axes], 0)?.f_to(device)?, amplitude })
    }
}
