//! The VAE's decoder.

use crynux_protocol::diffusion::Vae;
use tch::{Kind, Tensor};

use super::module::{GroupNormConfig, Module, channels_last, self_attention};
use crate::error::Result;

const EPSILON: f64 = 1e-6;

/// Gives `[1, height, width, 3]` in float32, with black at -1 and white at 1.
pub fn decode(root: &Module, vae: &Vae, latents: &Tensor) -> Result<Tensor> {
    let groups = GroupNormConfig { count: vae.groups, epsilon: EPSILON };
    let (first, decoder) = (root.at("post_quant_conv"), root.at("decoder"));
    let unscaling = Tensor::f_from_slice(vae.unscaling.as_flattened())?.f_view([-1, 2])?;
    let unscaling = unscaling.f_to_kind(Kind::Float)?.f_to(latents.device())?.f_unbind(1)?;
    let mut hidden = channels_last(latents)?.f_mul(&unscaling[0])?.f_add(&unscaling[1])?;
    hidden = first.linear(&hidden.f_to_kind(first.tensor("weight")?.kind())?)?;
    hidden = decoder.at("conv_in").conv3x3(&hidden)?;

    hidden = decoder.at("mid_block.resnets.0").resnet_block(&hidden, None, groups)?;
    hidden = attention(&decoder.at("mid_block.attentions.0"), &hidden, groups)?;
    hidden = decoder.at("mid_block.resnets.1").resnet_block(&hidden, None, groups)?;

    for level in 0..vae.widths.len() {
        let block = decoder.at("up_blocks").at(level);
        for layer in 0..vae.layers {
            hidden = block.at("resnets").at(layer).resnet_block(&hidden, None, groups)?;
        }
        if let Some(upsampler) = block.optional("upsamplers.0.conv") {
            let (_, height, width, _) = hidden.size4()?;
            hidden = upsampler.upsample(&hidden, [2 * height, 2 * width])?;
        }
    }
    hidden = decoder.at("conv_norm_out").norm_and_activate(&hidden, None, groups)?;
    Ok(decoder.at("conv_out").conv3x3(&hidden)?.f_to_kind(Kind::Float)?)
}

fn attention(module: &Module, input: &Tensor, groups: GroupNormConfig) -> Result<Tensor> {
    let normal = module.at("group_norm").group_norm(input, groups)?.f_flatten(1, 2)?;
    let attended = self_attention(&module.at("qkv").linear(&normal)?, 1, None)?;
    Ok(module.at("to_out.0").linear(&attended)?.f_view_as(input)?.f_add_(input)?)
}

/// The bytes of a decoded image, in host memory.
pub fn quantise(decoded: &Tensor) -> Result<Tensor> {
    let unit = decoded.f_mul_scalar(0.5)?.f_add_scalar(0.5)?.f_clamp(0.0, 1.0)?;
    let bytes = unit.f_mul_scalar(255.0)?.f_round()?.f_to_kind(Kind::Uint8)?;
    Ok(bytes.f_to(tch::Device::Cpu)?.f_contiguous()?)
}
