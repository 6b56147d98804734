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
        let hidden = self.convolve(&self.pixels(pictures, levels)?)?;
        group.tick()?;
        let table = || self.module(ModuleScope::Input, Role::Positions).map(|table| &table.weight);
        match self.vision.design {
            TowerKind::Tiled { side } => positions::add_nearest(&hidden, table()?, side, layout)?,
            TowerKind::Interpolated { side, .. } => {
                positions::add_interpolated(self, &hidden, table()?, side, layout)?;
            }
            TowerKind::Windowed { .. } => {}
        }
        self.in_window_order(hidden, layout)
    }

    /// Reorders a matrix that has a row for each patch, if the layout has windows.
    pub(super) fn in_window_order(&self, patches: Tensor, layout: &PatchLayout) -> Result<Tensor> {
        let Some(windows) = &layout.windows else { return Ok(patches) };
        let order = self.device.upload(windows.order.iter().copied())?;
        let tokens = patches.f_view([windows.order.len() as i64, -1])?;
        Ok(tokens.f_index_select(0, &order)?.f_view_as(&patches)?)
    }

    /// Tiles are `[tiles, 3, height, width]`, and others `[patches, 3, frames, patch, patch]`.
    fn pixels(&self, pictures: &[&Picture], levels: &[Vec<f32>; 3]) -> Result<Tensor> {
        let device = self.device.torch();
        let levels = Tensor::f_from_slice(&levels.concat())?.f_to_kind(self.kind)?.f_to(device)?;
        let channels = Tensor::f_from_slice(&[0, 256, 512])?.f_to(device)?;
        let [patch, merge, frames] =
            [self.vision.patch, self.vision.merge, self.vision.frames].map(|size| size as i64);
        let arrange = |picture: &&Picture| -> Result<Tensor> {
            let (height, width) = (picture.height as i64, picture.width as i64);
            let bytes = Tensor::f_from_slice(&picture.rgb)?.f_to(device)?;
            let indices = bytes.f_view([-1, 3])?.f_to_kind(Kind::Int)?.f_add_(&channels)?;
            let values = levels.f_index_select(0, &indices.f_view([-1])?)?;
            if matches!(self.vision.design, TowerKind::Tiled { .. }) {
                let planes = values.f_view([1, height, width, 3])?.f_permute([0, 3, 1, 2])?;
                return Ok(planes.f_contiguous()?);
            }
            let cut =
                values.f_reshape([-1, merge, patch, width / patch / merge, merge, patch, 3])?;
            let still =
                cut.f_permute([0, 3, 1, 4, 6, 2, 5])?.f_reshape([-1, 3, 1, patch, patch])?;
            Ok(still.f_expand([-1, -1, frames, -1, -1], false)?)
        };
        let parts = pictures.iter().map(arrange).collect::<Result<Vec<_>>>()?;
        // Channels last would select another convolution.
        Ok(Tensor::f_cat(&parts, 0)?.f_contiguous()?)
    }

    fn convolve(&self, pixels: &Tensor) -> Result<Tensor> {
        let WeightAndBias { weight, bias } = self.module(ModuleScope::Input, Role::Patches)?;
        let (stride, hidden) = (&weight.size()[2..], self.vision.hidden as i64);
        let patches = match self.vision.design {
            TowerKind::Tiled { .. } => {
                let planes = pixels.f_conv2d(weight, bias.as_ref(), stride, [0; 2], [1; 2], 1)?;
                planes.f_permute([0, 2, 3, 1])?.f_contiguous()?
            }
            _ => pixels.f_conv3d(weight, bias.as_ref(), stride, [0; 3], [1; 3], 1)?,
        };
        Ok(patches.f_view([-1, hidden])?)
    }
}
