//! Where Mistral 3's tower differs from the others: its pictures are one sequence, and its merger.

use crynux_protocol::description::{ModuleScope, Norm, PixtralTower, Role};
use crynux_protocol::images::Picture;
use tch::{Kind, Tensor};

use super::Tower;
use super::layout::PatchLayout;
use crate::collective::Group;
use crate::error::Result;
use crate::nn::{activate, normalize};

impl Tower {
    /// `[patches, hidden]`. The convolution takes the pictures padded to one size.
    pub(super) fn embed_joined(
        &self,
        pictures: &[&Picture],
        levels: &[Vec<f32>; 3],
        layout: &PatchLayout,
    ) -> Result<Tensor> {
        let largest = |axis: usize| layout.grids.iter().map(|grid| grid[axis]).max().unwrap_or(0);
        let [height, width] = [0, 1].map(|axis| (largest(axis) * self.vision.patch) as i64);
        let pad = |values: Tensor| -> Result<Tensor> {
            let (own_height, own_width, _) = values.size3()?;
            let planes = values.f_permute([2, 0, 1])?;
            Ok(planes.f_constant_pad_nd([0, width - own_width, 0, height - own_height])?)
        };
        let planes = Tensor::f_stack(&self.arrange_pixels(pictures, levels, pad)?, 0)?;
        let padded = self.convolve_planes(&planes.f_contiguous()?)?;
        drop(planes);
        let crop = |(padded, &[rows, columns]): (Tensor, &[usize; 2])| -> Result<Tensor> {
            let own = padded.f_narrow(0, 0, rows as i64)?.f_narrow(1, 0, columns as i64)?;
            Ok(own.f_flatten(0, 1)?)
        };
        let patches = padded.f_unbind(0)?.into_iter().zip(&layout.grids).map(crop);
        let patches = Tensor::f_cat(&patches.collect::<Result<Vec<_>>>()?, 0)?;
        self.normalize(ModuleScope::Input, Role::InputNorm, &patches)
    }

    /// `[1, 1, patches, patches]`, to be added to the scores. It hides other pictures.
    pub(super) fn picture_mask(&self, layout: &PatchLayout) -> Result<Tensor> {
        let lowest = match self.kind {
            Kind::Half => -65_504.0,
            Kind::BFloat16 => f32::from_bits(0xff7f_0000),
            _ => f32::MIN,
        };
        let (lengths, options) = (layout.lengths(), (self.kind, self.device.torch()));
        let patches = lengths.iter().sum();
        let mask = Tensor::f_full([1, 1, patches, patches], f64::from(lowest), options)?;
        let mut first = 0;
        for length in lengths {
            let _ = mask.f_narrow(2, first, length)?.f_narrow(3, first, length)?.f_zero_()?;
            first += length;
        }
        Ok(mask)
    }

    /// `[tokens, output]`. A token has each channel of its patches together.
    pub(super) fn merge_by_channel(
        &self,
        group: &Group,
        tower: PixtralTower,
        hidden: &Tensor,
        layout: &PatchLayout,
    ) -> Result<Tensor> {
        let (scope, merge) = (ModuleScope::Output, self.vision.merge as i64);
        let norm = Norm { epsilon: tower.projector_epsilon, ..self.vision.norm };
        let normed = normalize(hidden, norm, self.module(scope, Role::MlpNorm)?)?;
        let gather = |(patches, grid): (Tensor, &[usize; 2])| -> Result<Tensor> {
            let [down, across] = grid.map(|size| size as i64 / merge);
            let squares = patches.f_view([down, merge, across, merge, -1])?;
            Ok(squares.f_permute([0, 2, 4, 1, 3])?.f_reshape([down * across, -1])?)
        };
        let pictures = normed.f_split_with_sizes(layout.lengths(), 0)?;
        let tokens = pictures.into_iter().zip(&layout.grids).map(gather);
        let tokens = Tensor::f_cat(&tokens.collect::<Result<Vec<_>>>()?, 0)?;
        let merged = self.matmul(group, scope, Role::PatchMerger, &tokens)?;
        let inner = self.matmul(group, scope, Role::Up, &merged)?;
        self.matmul(group, scope, Role::Down, &activate(&inner, tower.projector_activation)?)
    }
}
