//! Encodes a job's prompts for the UNet, and passes them on to every rank that holds part of it.

use crynux_protocol::diffusion::{Chunk, Component, Conditioning, ImageJob, Term};
use tch::{Kind, Tensor};

use super::clip::Encoder;
use super::stage::Stage;
use crate::collective::Group;
use crate::error::{Error, Result};

/// With guidance the batch is the negative prompt and then the positive one.
pub struct Prompts {
    /// `[batch, positions, width]`
    pub context: Tensor,
    /// `[batch, width]`
    pub pooled: Option<Tensor>,
}

/// `None` on a rank that holds nothing of the UNet.
pub fn encode(stage: &Stage, group: &Group, job: &ImageJob) -> Result<Option<Prompts>> {
    let (pipeline, unet) = (&stage.pipeline, stage.pipeline.unet_units());
    if stage.units.start >= unet.end {
        return Ok(None);
    }
    let batch: Vec<&Conditioning> = job.negative.iter().chain([&job.prompt]).collect();
    if batch.iter().any(|prompt| prompt.encoders.len() != pipeline.encoders.len()) {
        return Err(Error::fault("the prompt is for another pipeline"));
    }
    let length = |chunk: &Chunk| chunk.first().map_or(0, |term| term.tokens.len() as i64);
    let (rows, positions) = (batch.len() as i64, job.prompt.encoders[0].iter().map(length).sum());

    let (mut parts, mut pooled) = (Vec::new(), None);
    let earlier = &pipeline.encoders[..stage.units.start.min(unet.start)];
    if let Some(last) = earlier.last() {
        let width = earlier.iter().map(|encoder| encoder.clip.width as i64).sum();
        parts.push(stage.receive(group, &[rows, positions, width], stage.kind)?);
        let receive = |width| stage.receive(group, &[rows, width as i64], stage.kind);
        pooled = last.pooled.map(receive).transpose()?;
    }
    for (component, root) in stage.modules(group) {
        let Component::Encoder(index) = component else { break };
        let encoder = Encoder { root, config: &pipeline.encoders[index], device: stage.device };
        parts.push(concat_map(&batch, 0, |prompt| {
            concat_map(&prompt.encoders[index], 1, |chunk| sum(stage, &encoder, chunk))
        })?);
        if encoder.config.pooled.is_some() {
            pooled = Some(concat_map(&batch, 0, |prompt| match &prompt.pooled {
                Some(tokens) => encoder.pooled(tokens),
                None => Err(Error::fault("the prompt has nothing to pool")),
            })?);
        }
    }
    let context = Tensor::f_cat(&parts, 2)?;
    if context.size3()?.1 != positions {
        return Err(Error::fault("the encoders' prompts differ in length"));
    }
    if stage.units.end < unet.end {
        [&context].into_iter().chain(&pooled).try_for_each(|tensor| stage.send(group, tensor))?;
    }
    Ok((stage.units.end > unet.start).then_some(Prompts { context, pooled }))
}

fn concat_map<T>(
    items: &[T],
    dimension: i64,
    each: impl Fn(&T) -> Result<Tensor>,
) -> Result<Tensor> {
    Ok(Tensor::f_cat(&items.iter().map(each).collect::<Result<Vec<_>>>()?, dimension)?)
}

/// The weighted sum of a chunk's terms. It is in float32, since the terms may nearly cancel.
fn sum(stage: &Stage, encoder: &Encoder, chunk: &Chunk) -> Result<Tensor> {
    let mut total = Tensor::f_zeros([1], (Kind::Float, stage.device.torch()))?;
    for Term { tokens, mask, factors } in chunk {
        let state = match stage.pipeline.is_xl() {
            true => encoder.penultimate(tokens, mask.as_deref())?,
            false => encoder.last(tokens, mask.as_deref())?,
        };
        let factors = Tensor::f_from_slice(factors)?.f_view([-1, 1])?;
        let factors = factors.f_to_device_(state.device(), Kind::Float, true, false)?;
        total = total.f_add(&state.f_mul(&factors)?)?;
    }
    Ok(total.f_to_kind(stage.kind)?)
}
