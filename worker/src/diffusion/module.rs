//! A unit's weights by name, and the layers that every network is made of.

use std::collections::HashMap;
use std::fmt::Display;

use tch::Tensor;

use super::ops::{GroupNorm, Norm, Ops};
use crate::collective::Group;
use crate::error::{Error, Result};

pub type Tensors = HashMap<String, Tensor>;

/// The weights under one name prefix, like a `torch.nn.Module`.
pub struct Module<'a> {
    tensors: &'a Tensors,
    group: &'a Group,
    pub ops: &'a dyn Ops,
    prefix: String,
}

#[derive(Clone, Copy)]
pub struct GroupNormConfig {
    pub count: usize,
    pub epsilon: f64,
}

impl<'a> Module<'a> {
    pub fn root(tensors: &'a Tensors, group: &'a Group, ops: &'a dyn Ops) -> Self {
        Self { tensors, group, ops, prefix: String::new() }
    }

    pub fn at(&self, name: impl Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    /// The child module of that name, if it has a weight.
    pub fn optional(&self, name: impl Display) -> Option<Self> {
        Some(self.at(name)).filter(|child| child.find("weight").is_some())
    }

    fn find(&self, name: &str) -> Option<&'a Tensor> {
        self.tensors.get(&format!("{}{name}", self.prefix))
    }

    /// Each use of a weight counts as progress, since a whole step can take a CPU minutes.
    pub fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        self.group.tick()?;
        self.find(name).ok_or_else(|| Error::fault(format!("{}{name} is not loaded", self.prefix)))
    }

    pub fn linear(&self, input: &Tensor) -> Result<Tensor> {
        Ok(input.f_linear(self.tensor("weight")?, self.find("bias"))?)
    }

    /// A 3×3 convolution that keeps the size.
    pub fn conv3x3(&self, input: &Tensor) -> Result<Tensor> {
        self.conv2d(input, 1, 1)
    }

    pub fn conv2d(&self, input: &Tensor, stride: i64, padding: i64) -> Result<Tensor> {
        let output = self.conv2d_without_bias(input, stride, padding)?;
        match self.find("bias") {
            Some(bias) => self.ops.add_bias(output, bias, None),
            None => Ok(output),
        }
    }

    /// A convolution without its bias, which on a card would take a pass of its own.
    fn conv2d_without_bias(&self, input: &Tensor, stride: i64, padding: i64) -> Result<Tensor> {
        let (input, filters) = (channels_first(input)?, self.tensor("weight")?);
        channels_last(&input.f_conv2d(
            filters,
            None::<&Tensor>,
            [stride; 2],
            [padding; 2],
            [1; 2],
            1,
        )?)
    }

    pub fn norm(&self, epsilon: f64) -> Result<Norm<'a>> {
        Ok(Norm { weight: self.tensor("weight")?, bias: self.tensor("bias")?, epsilon })
    }

    pub fn layer_norm(&self, input: &Tensor, epsilon: f64) -> Result<Tensor> {
        self.ops.add_and_layer_norm(&mut input.f_contiguous()?, None, &self.norm(epsilon)?)
    }

    pub fn group_norm(&self, input: &Tensor, groups: GroupNormConfig) -> Result<Tensor> {
        let norm = self.norm(groups.epsilon)?;
        self.ops.group_norm(
            input,
            &GroupNorm { norm, groups: groups.count, shift: None, then_silu: false },
        )
    }

    pub fn norm_and_activate(
        &self,
        input: &Tensor,
        shift: Option<&Tensor>,
        groups: GroupNormConfig,
    ) -> Result<Tensor> {
        let norm = self.norm(groups.epsilon)?;
        self.ops
            .group_norm(input, &GroupNorm { norm, groups: groups.count, shift, then_silu: true })
    }

    /// Two convolutions beside a shortcut. `time` is `[batch, width]`, and already activated.
    pub fn resnet_block(
        &self,
        input: &Tensor,
        time: Option<&Tensor>,
        groups: GroupNormConfig,
    ) -> Result<Tensor> {
        let (first, second) = (self.at("conv1"), self.at("conv2"));
        let mut hidden = self.at("norm1").norm_and_activate(input, None, groups)?;
        hidden = first.conv2d_without_bias(&hidden, 1, 1)?;
        let shift = match time {
            Some(time) => self.at("time_emb_proj").linear(time)?.f_add_(first.tensor("bias")?)?,
            None => first.tensor("bias")?.shallow_clone(),
        };
        hidden = self.at("norm2").norm_and_activate(&hidden, Some(&shift), groups)?;
        hidden = second.conv2d_without_bias(&hidden, 1, 1)?;
        let projected = self.optional("conv_shortcut").map(|it| it.linear(input)).transpose()?;
        self.ops.add_bias(hidden, second.tensor("bias")?, projected.as_ref().or(Some(input)))
    }

    /// Upsamples to a height and width by nearest neighbour, and then convolves.
    pub fn upsample(&self, input: &Tensor, size: [i64; 2]) -> Result<Tensor> {
        let large = channels_first(input)?.f_upsample_nearest2d(size, None, None)?;
        self.conv3x3(&channels_last(&large)?)
    }
}

/// A view in the order of dimensions that libtorch's image operations expect.
pub fn channels_first(image: &Tensor) -> Result<Tensor> {
    Ok(image.f_permute([0, 3, 1, 2])?)
}

pub fn channels_last(image: &Tensor) -> Result<Tensor> {
    Ok(image.f_permute([0, 2, 3, 1])?.f_contiguous()?)
}

/// Fused attention. The query, key and value are `[batch, positions, heads × head_dim]`.
pub fn attend(parts: [&Tensor; 3], heads: usize, mask: Option<&Tensor>) -> Result<Tensor> {
    let [query, key, value] =
        parts.map(|part| part.f_unflatten(-1, [heads as i64, -1])?.f_transpose(1, 2));
    let attended = Tensor::f_scaled_dot_product_attention(
        &query?, &key?, &value?, mask, 0.0, false, None, false,
    )?;
    Ok(attended.f_transpose(1, 2)?.f_flatten(2, 3)?.f_contiguous()?)
}

/// Self-attention over one projection that holds the query, key and value side by side.
pub fn self_attention(stacked: &Tensor, heads: usize, mask: Option<&Tensor>) -> Result<Tensor> {
    let parts = stacked.f_chunk(3, -1)?;
    attend([&parts[0], &parts[1], &parts[2]], heads, mask)
}
