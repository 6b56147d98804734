//! A rank's blocks of the UNet. Nothing here waits for the device, so a graph can capture it all.

use crynux_protocol::diffusion::{Component, FeatureMap, Unet, UnetBlock};
use tch::{Kind, Tensor};

use super::module::{
    GroupNormConfig, Module, attend, channels_first, channels_last, self_attention,
};
use super::stage::Stage;
use crate::collective::Group;
use crate::error::{Error, Result};

const LAYER_NORM_EPSILON: f64 = 1e-5;
const TRANSFORMER_EPSILON: f64 = 1e-6;
const MAX_PERIOD: f64 = 10_000.0;

/// Everything that a denoising step depends on.
pub struct Inputs {
    /// The latents in float32, scaled for this step. A rank without the first block takes only
    /// their shape.
    pub latents: Tensor,
    /// In float32: the timestep, the guidance for the guidance embedding, and SDXL's six sizes.
    pub scalars: Tensor,
    pub context: Tensor,
    pub pooled: Option<Tensor>,
}

/// The tensors that pass from block to block.
struct Activations {
    hidden: Tensor,
    /// The timestep embedding, after SiLU.
    time: Tensor,
    skips: Vec<Tensor>,
}

/// The predictions, in float32 and in the latents' layout, if this rank has the last block.
pub fn run(stage: &Stage, group: &Group, inputs: &Inputs) -> Result<Option<Tensor>> {
    let unet = &stage.pipeline.unet;
    let mut activations = None;
    for (component, root) in stage.modules(group) {
        let Component::Unet(block) = component else { continue };
        let mut current = match activations {
            Some(activations) => activations,
            None if block == UnetBlock::Down(0) => embed_inputs(&root, unet, inputs, stage.kind)?,
            None => receive(stage, group, block, inputs)?,
        };
        Block { module: root.at(unet.name(block)), unet, block, inputs }.run(&mut current)?;
        if block == UnetBlock::Up(0) {
            let active =
                root.at("conv_norm_out").norm_and_activate(&current.hidden, None, groups(unet))?;
            let predictions = channels_first(&root.at("conv_out").conv3x3(&active)?)?;
            return Ok(Some(predictions.f_contiguous()?.f_to_kind(Kind::Float)?));
        }
        activations = Some(current);
    }
    if let Some(Activations { hidden, time, skips }) = &activations {
        [hidden, time].into_iter().chain(skips).try_for_each(|tensor| stage.send(group, tensor))?;
    }
    Ok(None)
}

fn groups(unet: &Unet) -> GroupNormConfig {
    GroupNormConfig { count: unet.groups, epsilon: unet.epsilon }
}

fn receive(stage: &Stage, group: &Group, block: UnetBlock, inputs: &Inputs) -> Result<Activations> {
    let (unet, batch) = (&stage.pipeline.unet, inputs.context.size3()?.0);
    let (_, _, height, width) = inputs.latents.size4()?;
    let map = |FeatureMap { level, channels }| {
        let shrunk = |edge: i64| (edge as u64).div_ceil(1 << level) as i64;
        stage.receive(group, &[batch, shrunk(height), shrunk(width), channels as i64], stage.kind)
    };
    Ok(Activations {
        hidden: map(unet.input(block))?,
        time: stage.receive(group, &[batch, unet.time_width as i64], stage.kind)?,
        skips: unet.skips(block).into_iter().map(map).collect::<Result<_>>()?,
    })
}

fn embed_inputs(root: &Module, unet: &Unet, inputs: &Inputs, kind: Kind) -> Result<Activations> {
    let batch = inputs.context.size3()?.0;
    let scalars = inputs.scalars.f_split_with_sizes([1, 1, 6], 0)?;
    let sinusoids = |scalars: &Tensor, width| -> Result<Tensor> {
        Ok(sinusoidal_embedding(scalars, width, unet.frequency_shift, unet.cosines_first)?
            .f_to_kind(kind)?)
    };
    let embed = |name, input: &Tensor| {
        let hidden = root.at(name).at("linear_1").linear(input)?.f_silu()?;
        root.at(name).at("linear_2").linear(&hidden)
    };
    let mut time = sinusoids(&scalars[0], unet.levels[0].width)?;
    if let Some(width) = unet.guidance_width {
        let guidance = sinusoidal_embedding(&scalars[1], width, 1.0, false)?.f_to_kind(kind)?;
        time = time.f_add(&root.at("time_embedding.cond_proj").linear(&guidance)?)?;
    }
    let mut time = embed("time_embedding", &time.f_repeat([batch, 1])?)?;
    if let Some((addition, pooled)) = unet.addition.zip(inputs.pooled.as_ref()) {
        // diffusers holds the sizes in the pipeline's dtype, which may round them.
        let sizes = scalars[2].f_to_kind(kind)?.f_to_kind(Kind::Float)?;
        let sizes = sinusoids(&sizes, addition.number_width)?.f_view([1, -1])?;
        let both = Tensor::f_cat(&[pooled, &sizes.f_repeat([batch, 1])?], 1)?;
        time = time.f_add(&embed("add_embedding", &both)?)?;
    }
    let sample = channels_last(&inputs.latents.f_to_kind(kind)?.f_repeat([batch, 1, 1, 1])?)?;
    let hidden = root.at("conv_in").conv3x3(&sample)?;
    Ok(Activations { skips: vec![hidden.shallow_clone()], hidden, time: time.f_silu()? })
}

/// For each scalar a row of sines and cosines, at frequencies that fall geometrically.
fn sinusoidal_embedding(
    scalars: &Tensor,
    width: usize,
    shift: f64,
    cosines_first: bool,
) -> Result<Tensor> {
    let half = width as i64 / 2;
    let steps = Tensor::f_arange(half, (Kind::Float, scalars.device()))?;
    let exponents = steps.f_mul_scalar(-MAX_PERIOD.ln())?.f_div_scalar(half as f64 - shift)?;
    let angles = scalars.f_outer(&exponents.f_exp()?)?;
    let mut halves = [angles.f_sin()?, angles.f_cos()?];
    if cosines_first {
        halves.reverse();
    }
    Ok(Tensor::f_cat(&halves, 1)?.f_constant_pad_nd([0, width as i64 % 2])?)
}

struct Block<'a> {
    module: Module<'a>,
    unet: &'a Unet,
    block: UnetBlock,
    inputs: &'a Inputs,
}

impl Block<'_> {
    fn run(&self, activations: &mut Activations) -> Result<()> {
        match self.block {
            UnetBlock::Down(level) => {
                for layer in 0..self.unet.layers {
                    self.layer(layer, self.unet.levels[level].attends_down, activations)?;
                    activations.skips.push(activations.hidden.shallow_clone());
                }
                if let Some(downsampler) = self.module.optional("downsamplers.0.conv") {
                    activations.hidden = downsampler.conv2d(&activations.hidden, 2, 1)?;
                    activations.skips.push(activations.hidden.shallow_clone());
                }
            }
            UnetBlock::Middle => {
                self.layer(0, true, activations)?;
                self.layer(1, false, activations)?;
            }
            UnetBlock::Up(level) => {
                for layer in 0..=self.unet.layers {
                    let skip =
                        activations.skips.pop().ok_or_else(|| Error::fault("a skip is missing"))?;
                    activations.hidden = Tensor::f_cat(&[&activations.hidden, &skip], 3)?;
                    self.layer(layer, self.unet.levels[level].attends_up, activations)?;
                }
                // An odd edge was rounded up on the way down, so it does not simply double.
                if let Some(next) = activations.skips.last() {
                    let (_, height, width, _) = next.size4()?;
                    let upsampler = self.module.at("upsamplers.0.conv");
                    activations.hidden =
                        upsampler.upsample(&activations.hidden, [height, width])?;
                }
            }
        }
        Ok(())
    }

    fn layer(&self, index: usize, attends: bool, activations: &mut Activations) -> Result<()> {
        let resnet_block = self.module.at("resnets").at(index);
        activations.hidden = resnet_block.resnet_block(
            &activations.hidden,
            Some(&activations.time),
            groups(self.unet),
        )?;
        if attends {
            activations.hidden =
                self.transform(&self.module.at("attentions").at(index), &activations.hidden)?;
        }
        Ok(())
    }

    fn transform(&self, module: &Module, input: &Tensor) -> Result<Tensor> {
        let level = self.unet.levels[self.unet.input(self.block).level];
        let groups = GroupNormConfig { epsilon: TRANSFORMER_EPSILON, ..groups(self.unet) };
        let mut hidden = module.at("norm").group_norm(input, groups)?.f_flatten(1, 2)?;
        hidden = module.at("proj_in").linear(&hidden)?;
        // The last branch's output. The next norm adds it, as it reads `hidden` anyway.
        let mut delta = None;
        for layer in 0..level.depth {
            let layer = module.at("transformer_blocks").at(layer);
            let mut project = |norm, name, delta: Option<Tensor>| {
                let norm = layer.at(norm).norm(LAYER_NORM_EPSILON)?;
                layer.at(name).linear(&layer.ops.add_and_layer_norm(
                    &mut hidden,
                    delta.as_ref(),
                    &norm,
                )?)
            };
            let own = self_attention(&project("norm1", "attn1.qkv", delta)?, level.heads, None)?;
            delta = Some(layer.at("attn1.to_out.0").linear(&own)?);

            let query = project("norm2", "attn2.to_q", delta)?;
            let prompt = layer.at("attn2.kv").linear(&self.inputs.context)?.f_chunk(2, -1)?;
            let read = attend([&query, &prompt[0], &prompt[1]], level.heads, None)?;
            delta = Some(layer.at("attn2.to_out.0").linear(&read)?);

            let gated = layer.ops.geglu(&project("norm3", "ff.net.0.proj", delta)?)?;
            delta = Some(layer.at("ff.net.2").linear(&gated)?);
        }
        if let Some(delta) = delta {
            hidden = hidden.f_add_(&delta)?;
        }
        Ok(module.at("proj_out").linear(&hidden)?.f_view_as(input)?.f_add_(input)?)
    }
}
