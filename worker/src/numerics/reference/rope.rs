//! RoPE: the cosines and sines of a pass's positions, and their application to heads.

use crynux_protocol::description::Rope;
use tch::{Kind, Tensor};

use super::pass::Input;
use crate::device::Device;
use crate::error::Result;
use crate::nn::RopeFrequencies;

pub struct RotaryEmbedding {
    short: RopeFrequencies,
    long: RopeFrequencies,
    /// Which of a token's three positions each pair follows.
    axes: Option<Tensor>,
}

impl RotaryEmbedding {
    pub fn new(rope: &Rope, device: Device) -> Result<Self> {
        let axes = (!rope.axes.is_empty()).then(|| device.upload(rope.axes.iter().copied()));
        Ok(Self {
            short: RopeFrequencies::new(rope, false, device.torch())?,
            long: RopeFrequencies::new(rope, true, device.torch())?,
            axes: axes.transpose()?,
        })
    }

    pub fn at(&self, input: &Input, kind: Kind) -> Result<CosSin> {
        let mrope_positions =
            input.images.as_ref().and_then(|images| images.mrope_positions.as_ref());
        let positions = match mrope_positions.zip(self.axes.as_ref()) {
            Some((mrope_positions, axes)) => mrope_positions.f_index_select(1, axes)?,
            None => input.positions.f_unsqueeze(1)?,
        };
        CosSin::at(&positions, if input.uses_long_rope { &self.long } else { &self.short }, kind)
    }
}

/// The cosines and sines of some positions, `[positions, dimensions that rotate]`.
pub struct CosSin {
    pub cos: Tensor,
    pub sin: Tensor,
}

impl CosSin {
    /// `positions` has a row for each token, with one position or one for each pair.
    pub fn at(positions: &Tensor, frequencies: &RopeFrequencies, kind: Kind) -> Result<Self> {
        let angles = positions.f_to_kind(Kind::Float)?.f_mul(&frequencies.inv_freq)?;
        let angles = Tensor::f_cat(&[&angles, &angles], -1)?;
        let finish = |values: Tensor| values.f_mul_scalar(frequencies.mscale)?.f_to_kind(kind);
        Ok(Self { cos: finish(angles.f_cos()?)?, sin: finish(angles.f_sin()?)? })
    }

    /// `heads` is `[rows, heads, positions, head_dim]`.
    pub fn apply(&self, heads: &Tensor) -> Result<Tensor> {
        let (rotating, width) = (self.cos.size2()?.1, heads.size4()?.3);
        if rotating == width {
            return self.rotate(heads);
        }
        let parts = heads.f_split_with_sizes([rotating, width - rotating], -1)?;
        Ok(Tensor::f_cat(&[&self.rotate(&parts[0])?, &parts[1]], -1)?)
    }

    fn rotate(&self, heads: &Tensor) -> Result<Tensor> {
        let halves = heads.f_chunk(2, -1)?;
        let rotated_half = Tensor::f_cat(&[&halves[1].f_neg()?, &halves[0]], -1)?;
        Ok(heads.f_mul(&self.cos)?.f_add(&rotated_half.f_mul(&self.sin)?)?)
    }
}
