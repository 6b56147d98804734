//! RoPE's frequencies, in one table that serves every job.

use crynux_protocol::description::Rope;
use tch::{Device, Tensor};

use crate::error::Result;
use crate::nn::RopeFrequencies;

pub struct RopeTable {
    /// `[3, pairs]` in float32: each pair's radians per position, the same for long RoPE, and the
    /// axis that it follows.
    pub table: Tensor,
    /// The factor on cosines and sines.
    pub mscale: f64,
}

impl RopeTable {
    pub fn new(rope: &Rope, device: Device) -> Result<Self> {
        let RopeFrequencies { inv_freq, mscale } = RopeFrequencies::new(rope, false, Device::Cpu)?;
        let long = RopeFrequencies::new(rope, true, Device::Cpu)?.inv_freq;
        let axis = |pair| f32::from(rope.axes.get(pair).copied().unwrap_or(0));
        let axes = Tensor::f_from_slice(&Vec::from_iter((0..inv_freq.numel()).map(axis)))?;
        Ok(Self { table: Tensor::f_stack(&[inv_freq, long, axes], 0)?.f_to(device)?, mscale })
    }
}
