//! RoPE over a picture: half of a head's pairs follow the row, and half the column.

use crynux_protocol::description::{Rope, RopeScaling, TowerKind};
use tch::{Kind, Tensor};

use super::Tower;
use super::layout::PatchLayout;
use crate::error::Result;
use crate::nn::RopeFrequencies;

const QWEN_THETA: f64 = 10_000.0;

/// `[patches, 1, sections, width]`, in the dtype that the rotation is computed in. A pair is one
/// dimension from each half of a head's section.
pub struct VisionRope {
    cos: Tensor,
    sin: Tensor,
}

impl VisionRope {
    /// `None` for a tower without RoPE.
    pub fn new(tower: &Tower, layout: &PatchLayout) -> Result<Option<Self>> {
        let head_dim = tower.vision.head_dim();
        let frequencies = |theta, dimensions| -> Result<Tensor> {
            let rope = Rope { theta, scaling: RopeScaling::None, dimensions, axes: Vec::new() };
            Ok(RopeFrequencies::new(&rope, false, tower.device.torch())?.inv_freq)
        };
        let coordinates = || -> Result<Tensor> {
            let all = tower.device.upload(layout.all_coordinates().flatten())?.f_view([-1, 2])?;
            Ok(tower.in_window_order(all, layout)?.f_unsqueeze(2)?)
        };
        let (angles, sections, kind) = match tower.vision.design {
            TowerKind::Tiled { .. } | TowerKind::Siglip { .. } => return Ok(None),
            TowerKind::Windowed { .. } | TowerKind::Interpolated { .. } => {
                (coordinates()?.f_mul(&frequencies(QWEN_THETA, head_dim / 2)?)?, 1, Kind::Float)
            }
            // The column has the first section, and the row the second.
            TowerKind::Gemma4(it) => {
                let angles =
                    coordinates()?.f_flip(1)?.f_mul(&frequencies(it.theta, head_dim / 2)?)?;
                (angles, 2, tower.kind)
            }
            // Row and column take turns at the frequencies.
            TowerKind::Pixtral(it) => {
                let by_axis = frequencies(it.theta, head_dim)?.f_view([-1, 2])?.f_tr()?;
                (coordinates()?.f_mul(&by_axis)?, 1, tower.kind)
            }
        };
        let angles = angles.f_reshape([-1, 1, sections, head_dim as i64 / 2 / sections])?;
        let angles = Tensor::f_cat(&[&angles, &angles], -1)?;
        let (cos, sin) = (angles.f_cos()?.f_to_kind(kind)?, angles.f_sin()?.f_to_kind(kind)?);
        Ok(Some(Self { cos, sin }))
    }

    /// `heads` is `[patches, heads, head_dim]`.
    pub fn apply(&self, heads: &Tensor) -> Result<Tensor> {
        let sections = heads.f_to_kind(self.cos.kind())?.f_unflatten(2, &self.cos.size()[2..])?;
        let halves = sections.f_chunk(2, -1)?;
        let mut rotated_half = Tensor::f_cat(&[&halves[1].f_neg()?, &halves[0]], -1)?;
        let rotated = sections.f_mul(&self.cos)?.f_add_(&rotated_half.f_mul_(&self.sin)?)?;
        Ok(rotated.f_flatten(2, 3)?.f_to_kind(heads.kind())?)
    }
}
