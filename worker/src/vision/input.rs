//! Patch embedding: turns pixels into the first block's input.

use crynux_protocol::description::{ModuleScope, Role, TowerKind};
use crynux_protocol::images::Picture;
use tch::{Kind, Tensor};

use super::Tower;
use super::layout::PatchLayout;
use super::positions;
use crate::collective::Group;
use crate::error::Result;
use crate::nn::WeightAndBias;

impl Tower {
    /// `[patches, hidden]`, in the layout's order.
    pub(super) fn embed(
        &self,
        group: &Group,
        pictures: &[&Picture],
        levels: &[Vec<f32>; 3],
        layout: &PatchLayout,
    ) -> Result<Tensor> {
        let table = || self.module(ModuleScope::Input, Role::Positions).map(|table| &table.weight);
        let hidden = match self.vision.design {
            TowerKind::Tiled { side } => {
                let hidden = self.embed_squares(pictures, levels)?.f_flatten(0, 1)?;
                positions::add_nearest(&hidden, table()?, side, layout)?;
                hidden
            }
            TowerKind::Siglip { .. } => {
                self.embed_squares(pictures, levels)?.f_add_(table()?)?.f_flatten(0, 1)?
            }
            TowerKind::Interpolated { side, .. } => {
                let hidden = self.embed_as_video(pictures, levels)?;
                positions::add_interpolated(self, &hidden, table()?, side, layout)?;
                hidden
            }
            TowerKind::Windowed { .. } => self.embed_as_video(pictures, levels)?,
            TowerKind::Gemma4(_) => self.embed_padded(pictures, levels, layout)?,
            TowerKind::Pixtral(_) => self.embed_joined(pictures, levels, layout)?,
        };
        group.tick()?;
        self.in_window_order(hidden, layout)
    }

    /// Reorders a matrix that has a row for each patch, if the layout has windows.
    pub(super) fn in_window_order(&self, patches: Tensor, layout: &PatchLayout) -> Result<Tensor> {
        let Some(windows) = &layout.windows else { return Ok(patches) };
        let order = self.device.upload(windows.order.iter().copied())?;
        let tokens = patches.f_view([windows.order.len() as i64, -1])?;
        Ok(tokens.f_index_select(0, &order)?.f_view_as(&patches)?)
    }

    /// What `arrange` makes of each picture's values, which are `[height, width, 3]`.
    pub(super) fn arrange_pixels(
        &self,
        pictures: &[&Picture],
        levels: &[Vec<f32>; 3],
        arrange: impl Fn(Tensor) -> Result<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let device = self.device.torch();
        let levels = Tensor::f_from_slice(&levels.concat())?.f_to_kind(self.kind)?.f_to(device)?;
        let channels = Tensor::f_from_slice(&[0, 256, 512])?.f_to(device)?;
        let look_up = |picture: &&Picture| {
            let bytes = Tensor::f_from_slice(&picture.rgb)?.f_to(device)?;
            let indices = bytes.f_view([-1, 3])?.f_to_kind(Kind::Int)?.f_add_(&channels)?;
            let values = levels.f_index_select(0, &indices.f_view([-1])?)?;
            arrange(values.f_view([picture.height as i64, picture.width as i64, 3])?)
        };
        pictures.iter().map(look_up).collect()
    }

    /// From `[pictures, 3, height, width]` to `[pictures, rows, columns, hidden]`. Pixels with their
    /// channels last would select another convolution.
    pub(super) fn convolve_planes(&self, planes: &Tensor) -> Result<Tensor> {
        let WeightAndBias { weight, bias } = self.module(ModuleScope::Input, Role::Patches)?;
        let patches =
            planes.f_conv2d(weight, bias.as_ref(), &weight.size()[2..], [0; 2], [1; 2], 1)?;
        Ok(patches.f_permute([0, 2, 3, 1])?.f_contiguous()?)
    }

    /// `[pictures, patches, hidden]`.
    fn embed_squares(&self, pictures: &[&Picture], levels: &[Vec<f32>; 3]) -> Result<Tensor> {
        let to_planes = |values: Tensor| Ok(values.f_permute([2, 0, 1])?.f_contiguous()?);
        let planes = Tensor::f_stack(&self.arrange_pixels(pictures, levels, to_planes)?, 0)?;
        Ok(self.convolve_planes(&planes)?.f_flatten(1, 2)?)
    }

    /// `[patches, hidden]`. The convolution takes `[patches, 3, frames, patch, patch]`.
    fn embed_as_video(&self, pictures: &[&Picture], levels: &[Vec<f32>; 3]) -> Result<Tensor> {
        let [patch, merge, frames] =
            [self.vision.patch, self.vision.merge, self.vision.frames].map(|size| size as i64);
        let to_frames = |values: Tensor| {
            let across = values.size3()?.1 / patch / merge;
            let cut = values.f_reshape([-1, merge, patch, across, merge, patch, 3])?;
            let still =
                cut.f_permute([0, 3, 1, 4, 6, 2, 5])?.f_reshape([-1, 3, 1, patch, patch])?;
            Ok(still.f_expand([-1, -1, frames, -1, -1], false)?)
        };
        // Channels last would select another convolution.
        let pixels =
            Tensor::f_cat(&self.arrange_pixels(pictures, levels, to_frames)?, 0)?.f_contiguous()?;
        let WeightAndBias { weight, bias } = self.module(ModuleScope::Input, Role::Patches)?;
        let patches =
            pixels.f_conv3d(weight, bias.as_ref(), &weight.size()[2..], [0; 3], [1; 3], 1)?;
        Ok(patches.f_view([-1, self.vision.hidden as i64])?)
    }
}
