//! Where the towers of Gemma 3 and 4 differ from the others: pooling, and Gemma 4's padded patches.

use crynux_protocol::description::{ModuleScope, Role};
use crynux_protocol::images::Picture;
use tch::{Kind, Tensor};

use super::Tower;
use super::layout::PatchLayout;
use crate::collective::Group;
use crate::error::Result;
use crate::nn::unit_rms;

impl Tower {
    /// Gemma 3's `[tokens, output]`. The norm and the matmul read the pooled planes where they lie,
    /// as in transformers, since that decides the order of their sums.
    pub(super) fn pool_planes(&self, hidden: &Tensor, side: usize) -> Result<Tensor> {
        let (side, merge, width) = (side as i64, self.vision.merge as i64, hidden.size2()?.1);
        let patches = self.normalize(ModuleScope::Output, Role::MlpNorm, hidden)?;
        let planes = patches.f_view([-1, side, side, width])?.f_permute([0, 3, 1, 2])?;
        let pooled = planes.f_contiguous()?.f_avg_pool2d(merge, merge, 0, false, true, None)?;
        let tokens = pooled.f_flatten(2, 3)?.f_transpose(1, 2)?;
        let scale = self.wide_output_weight(Role::PooledNorm)?.f_add_scalar(1)?;
        let normed =
            unit_rms(&tokens, self.vision.norm.epsilon)?.f_mul(&scale)?.f_to_kind(self.kind)?;
        let projection = &self.module(ModuleScope::Output, Role::Projection)?.weight;
        Ok(normed.f_reshape([-1, width])?.f_mm(projection)?)
    }

    /// Gemma 4's `[patches, hidden]`, with any padding.
    pub(super) fn embed_padded(
        &self,
        pictures: &[&Picture],
        levels: &[Vec<f32>; 3],
        layout: &PatchLayout,
    ) -> Result<Tensor> {
        // The tower centres the processor's values before they are rounded. Padding is 0 there.
        let centre = |level: f32| 2.0 * (level - 0.5);
        let levels = levels.each_ref().map(|all| all.iter().copied().map(centre).collect());
        let patch = self.vision.patch as i64;
        let cut = |values: Tensor| -> Result<Tensor> {
            let squares = values.f_view([-1, patch, values.size3()?.1 / patch, patch * 3])?;
            let patches = squares.f_transpose(1, 2)?.f_reshape([-1, patch * patch * 3])?;
            let own = patches.size2()?.0;
            let padding = layout.padded_length.map_or(0, |length| length as i64 - own);
            Ok(patches.f_pad([0, 0, 0, padding], "constant", f64::from(centre(0.0)))?)
        };
        let patches = Tensor::f_cat(&self.arrange_pixels(pictures, &levels, cut)?, 0)?;
        let mut hidden = self.linear(ModuleScope::Input, Role::Patches)?.forward(&patches)?;
        drop(patches);

        let tables = &self.module(ModuleScope::Input, Role::AxisPositions)?.weight;
        let look_up = |table: i64, axis: usize| -> Result<Tensor> {
            let indices = self.device.upload(layout.all_coordinates().map(|at| at[axis].max(0)))?;
            Ok(tables.f_select(0, table)?.f_index_select(0, &indices)?)
        };
        let mut positions = look_up(0, 1)?.f_add_(&look_up(1, 0)?)?;
        Ok(hidden.f_add_(&positions.f_masked_fill_(&self.is_padding(layout)?, 0)?)?)
    }

    /// `[pictures, 1, patches, patches]`, if any picture has padding.
    pub(super) fn padding_mask(&self, layout: &PatchLayout) -> Result<Option<Tensor>> {
        let Some(length) = layout.padded_length.map(|length| length as i64) else {
            return Ok(None);
        };
        if layout.lengths().iter().all(|&own| own == length) {
            return Ok(None);
        }
        let is_seen = self.is_padding(layout)?.f_logical_not()?.f_view([-1, 1, 1, length])?;
        Ok(Some(is_seen.f_expand([-1, -1, length, -1], false)?.f_contiguous()?))
    }

    /// Gemma 4's `[tokens, output]`. It takes the means by a matmul, which sums in its own order.
    pub(super) fn pool_padded(
        &self,
        group: &Group,
        hidden: &Tensor,
        layout: &PatchLayout,
    ) -> Result<Tensor> {
        let (merge, (all_patches, width)) = (self.vision.merge as i64, hidden.size2()?);
        let (pictures, area) = (layout.grids.len() as i64, merge * merge);
        let (length, slots) = (all_patches / pictures, all_patches / pictures / area);
        let token_of = |(patch, [row, column]): (i64, [i64; 2])| {
            let across = layout.grids[(patch / length) as usize][1] as i64 / merge;
            row.max(0) / merge * across + column.max(0) / merge
        };
        let token_of = self.device.upload((0..).zip(layout.all_coordinates()).map(token_of))?;
        let weights =
            Tensor::f_zeros([pictures, length, slots], (Kind::Float, hidden.device()))?
                .f_scatter_value_(2, &token_of.f_view([pictures, length, 1])?, 1.0 / area as f64)?;
        let patches = hidden.f_masked_fill(&self.is_padding(layout)?, 0)?.f_to_kind(Kind::Float)?;
        let means = weights.f_transpose(1, 2)?.f_matmul(&patches.f_view([pictures, -1, width])?)?;

        let own_tokens = |(index, own): (i64, i64)| index * slots..index * slots + own / area;
        let kept = self.device.upload((0..).zip(layout.lengths()).flat_map(own_tokens))?;
        let rounded = means.f_view([-1, width])?.f_index_select(0, &kept)?.f_to_kind(self.kind)?;
        let mut tokens = rounded.f_to_kind(Kind::Float)?.f_mul_scalar((width as f64).sqrt())?;
        if self.has(ModuleScope::Output, Role::PooledBias) {
            tokens = tokens.f_sub(&self.wide_output_weight(Role::PooledBias)?)?;
            tokens = tokens.f_mul(&self.wide_output_weight(Role::PooledScale)?)?;
        }
        let normed = self.normalize_unscaled(&tokens.f_to_kind(self.kind)?)?;
        self.matmul(group, ModuleScope::Output, Role::Down, &normed)
    }

    /// Normalises each of Gemma 4's heads. Values have no scale.
    pub(super) fn normalize_heads(&self, scope: ModuleScope, qkv: &mut [Tensor]) -> Result<()> {
        for (part, role) in qkv.iter_mut().zip([Some(Role::QueryNorm), Some(Role::KeyNorm), None]) {
            let heads = part.f_view([-1, self.vision.head_dim() as i64])?;
            let normed = match role {
                Some(role) => self.normalize(scope, role, &heads)?,
                None => self.normalize_unscaled(&heads)?,
            };
            *part = normed.f_view_as(part)?;
        }
        Ok(())
    }

    fn normalize_unscaled(&self, input: &Tensor) -> Result<Tensor> {
        Ok(unit_rms(input, self.vision.norm.epsilon)?.f_to_kind(input.kind())?)
    }

    /// `[patches, 1]`.
    fn is_padding(&self, layout: &PatchLayout) -> Result<Tensor> {
        let rows = self.device.upload(layout.all_coordinates().map(|[row, _]| row))?;
        Ok(rows.f_lt(0)?.f_unsqueeze(1)?)
    }

    fn wide_output_weight(&self, role: Role) -> Result<Tensor> {
        Ok(self.module(ModuleScope::Output, role)?.weight.f_to_kind(Kind::Float)?)
    }
}
