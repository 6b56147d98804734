//! The memory-bound operations between a network's matmuls: norms, gates and bias additions.

mod fused;
mod libtorch;
#[cfg(test)]
mod tests;

use tch::{Kind, Tensor};

use crate::device::Device;
use crate::error::Result;

pub struct Norm<'a> {
    pub weight: &'a Tensor,
    pub bias: &'a Tensor,
    pub epsilon: f64,
}

pub struct GroupNorm<'a> {
    pub norm: Norm<'a>,
    pub groups: usize,
    /// This is added before the norm. It is `[channels]`, or `[batch, channels]`.
    pub shift: Option<&'a Tensor>,
    pub then_silu: bool,
}

/// Every tensor is contiguous, with its channels last.
pub trait Ops {
    /// `image` is `[batch, height, width, channels]`.
    fn group_norm(&self, image: &Tensor, norm: &GroupNorm) -> Result<Tensor>;

    /// Adds `delta` to `hidden`, and gives the norm of the sum.
    fn add_and_layer_norm(
        &self,
        hidden: &mut Tensor,
        delta: Option<&Tensor>,
        norm: &Norm,
    ) -> Result<Tensor>;

    /// The first half of each row, times the GELU of its second half.
    fn geglu(&self, halves: &Tensor) -> Result<Tensor>;

    /// `bias` is `[channels]`, and `shortcut` has the shape of `hidden`.
    fn add_bias(&self, hidden: Tensor, bias: &Tensor, shortcut: Option<&Tensor>) -> Result<Tensor>;
}

/// The two implementations round differently, so only the device chooses. A rank that fell back
/// after an error would compute other pixels than its neighbours.
pub fn load(device: Device, kind: Kind) -> Result<Box<dyn Ops>> {
    Ok(match device {
        Device::Cuda { card, stream } if fused::build(kind).runs_on(card)? => {
            Box::new(fused::Fused::load(card, stream, kind)?)
        }
        _ => Box::new(libtorch::Libtorch),
    })
}
