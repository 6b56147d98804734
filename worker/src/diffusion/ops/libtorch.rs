//! [`Ops`] on libtorch's operations: for the CPU, older cards and odd widths.

use tch::Tensor;

use super::{GroupNorm, Norm, Ops};
use crate::diffusion::module::{channels_first, channels_last};
use crate::error::Result;

pub struct Libtorch;

impl Ops for Libtorch {
    /// libtorch has no channels-last kernel for a card, and the CPU's loses digits on large images.
    fn group_norm(&self, image: &Tensor, norm: &GroupNorm) -> Result<Tensor> {
        let GroupNorm { norm: Norm { weight, bias, epsilon }, groups, shift, then_silu } = *norm;
        let shifted = match shift {
            Some(shift) => image.f_add(&shift.f_unsqueeze(-2)?.f_unsqueeze(-2)?)?,
            None => image.shallow_clone(),
        };
        let planes = channels_first(&shifted)?.f_contiguous()?;
        drop(shifted);
        let normal = planes.f_group_norm(groups as i64, Some(weight), Some(bias), epsilon, true)?;
        drop(planes);
        let mut normal = channels_last(&normal)?;
        Ok(if then_silu { normal.f_silu_()? } else { normal })
    }

    fn add_and_layer_norm(
        &self,
        hidden: &mut Tensor,
        delta: Option<&Tensor>,
        &Norm { weight, bias, epsilon }: &Norm,
    ) -> Result<Tensor> {
        if let Some(delta) = delta {
            let _ = hidden.f_add_(delta)?;
        }
        Ok(hidden.f_layer_norm(weight.size(), Some(weight), Some(bias), epsilon, true)?)
    }

    fn geglu(&self, halves: &Tensor) -> Result<Tensor> {
        let halves = halves.f_chunk(2, -1)?;
        Ok(halves[1].f_gelu("none")?.f_mul_(&halves[0])?)
    }

    fn add_bias(
        &self,
        mut hidden: Tensor,
        bias: &Tensor,
        shortcut: Option<&Tensor>,
    ) -> Result<Tensor> {
        for term in [bias].into_iter().chain(shortcut) {
            hidden = hidden.f_add_(term)?;
        }
        Ok(hidden)
    }
}
