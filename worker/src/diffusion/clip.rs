//! CLIP's layers, and its text encoder.

use std::ops::Range;

use crynux_protocol::diffusion::{Clip, TextEncoder};
use crynux_protocol::job::Token;
use tch::{Kind, Tensor};

use super::module::{Module, self_attention};
use crate::device::Device;
use crate::error::{Error, Result};

/// `hidden` is `[1, positions, width]`.
pub fn run_layers(
    root: &Module,
    clip: &Clip,
    layers: Range<usize>,
    mut hidden: Tensor,
    mask: Option<&Tensor>,
) -> Result<Tensor> {
    for layer in layers {
        let layer = root.at(format_args!("encoder.layers.{layer}"));
        let normal = layer.at("layer_norm1").layer_norm(&hidden, clip.epsilon)?;
        let attended =
            self_attention(&layer.at("self_attn.qkv").linear(&normal)?, clip.heads, mask)?;
        hidden = hidden.f_add(&layer.at("self_attn.out_proj").linear(&attended)?)?;
        let normal = layer.at("layer_norm2").layer_norm(&hidden, clip.epsilon)?;
        let wide = layer.at("mlp.fc1").linear(&normal)?;
        let active = match clip.is_quick {
            true => wide.f_mul(&wide.f_mul_scalar(1.702)?.f_sigmoid()?)?,
            false => wide.f_gelu("none")?,
        };
        hidden = hidden.f_add(&layer.at("mlp.fc2").linear(&active)?)?;
    }
    Ok(hidden)
}

pub struct Encoder<'a> {
    pub root: Module<'a>,
    pub config: &'a TextEncoder,
    pub device: Device,
}

impl Encoder<'_> {
    /// The last hidden state, normalised: `[1, positions, width]`, as is the penultimate one.
    pub fn last(&self, tokens: &[Token], mask: Option<&[bool]>) -> Result<Tensor> {
        let clip = &self.config.clip;
        self.root
            .at("final_layer_norm")
            .layer_norm(&self.after(clip.layers, tokens, mask)?, clip.epsilon)
    }

    pub fn penultimate(&self, tokens: &[Token], mask: Option<&[bool]>) -> Result<Tensor> {
        self.after(self.config.clip.layers - 1, tokens, mask)
    }

    /// `[1, pooled]`
    pub fn pooled(&self, tokens: &[Token]) -> Result<Tensor> {
        let end = self.config.end_token.or(tokens.iter().copied().max());
        let index = tokens.iter().position(|&token| Some(token) == end).unwrap_or(0);
        self.root.at("text_projection").linear(&self.last(tokens, None)?.f_select(1, index as i64)?)
    }

    fn after(&self, layers: usize, tokens: &[Token], mask: Option<&[bool]>) -> Result<Tensor> {
        let TextEncoder { vocabulary, positions, .. } = *self.config;
        // On a card a bad index would corrupt the whole CUDA context.
        if tokens.len() > positions || tokens.iter().any(|&token| token as usize >= vocabulary) {
            return Err(Error::configuration(format!(
                "the tokenizer does not fit its text encoder, which has {vocabulary} tokens and \
                 {positions} positions"
            )));
        }
        let length = tokens.len() as i64;
        let table = |name| self.root.at("embeddings").at(name).tensor("weight");
        let words =
            table("token_embedding")?.f_index_select(0, &self.device.upload(tokens.to_vec())?)?;
        let hidden = words.f_add(&table("position_embedding")?.f_narrow(0, 0, length)?)?;
        let mut visible =
            Tensor::f_ones([length, length], (Kind::Bool, hidden.device()))?.f_tril(0)?;
        if let Some(mask) = mask {
            visible = visible.f_logical_and(&self.device.upload(mask.to_vec())?)?;
        }
        let visible = visible.f_view([1, 1, length, length])?;
        run_layers(&self.root, &self.config.clip, 0..layers, hidden.f_unsqueeze(0)?, Some(&visible))
    }
}
