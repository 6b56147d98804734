//! From a pass's positions to its cosines and sines.

use crynux_protocol::description::Rope;
use tch::{Kind, Tensor};

use super::ops::Rotation;
use super::pass::Input;
use crate::decoder::Frequencies;
use crate::device::Device;
use crate::error::Result;

pub struct Rotary {
    short: Frequencies,
    long: Frequencies,
    /// Which of a token's three positions each pair follows.
    axes: Option<Tensor>,
}

impl Rotary {
    pub fn new(rope: &Rope, device: Device) -> Result<Self> {
        let axes = (!rope.axes.is_empty()).then(|| device.upload(rope.axes.iter().copied()));
        Ok(Self {
            short: Frequencies::new(rope, false, device.torch())?,
            long: Frequencies::new(rope, true, device.torch())?,
            axes: axes.transpose()?,
        })
    }

    pub fn at(&self, input: &Input, kind: Kind) -> Result<Rotation> {
        let placement = input.images.as_ref().and_then(|images| images.placement.as_ref());
        let positions = match placement.zip(self.axes.as_ref()) {
            Some((placement, axes)) => placement.f_index_select(1, axes)?,
            None => input.positions.f_unsqueeze(1)?,
        };
        Rotation::at(&positions, if input.uses_long_rope { &self.long } else { &self.short }, kind)
    }
}
