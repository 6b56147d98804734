//! Compares the fused kernels with libtorch's on this card, before any task depends on them.
//! Another libtorch may sum in another order, and then they are not used.

use crynux_protocol::description::Activation;
use tch::{Kind, Tensor};

use super::fused::{Fused, NORMED_HEAD_DIM, has_wide_scale};
use super::rope::CosSin;
use super::stage::Stage;
use crate::error::Result;
use crate::nn::{WeightAndBias, activate, mean_square, normalize};
use crate::sys::kernel::Address;

/// One row count of each class that libtorch treats differently.
const ROW_COUNTS: [i64; 6] = [1, 2, 5, 8, 16, 70];
/// How many means are compared. Another order changes about every third float32 mean.
const MEANS: i64 = 48;
/// A head's mean is seen only through its 16-bit results, so it takes many.
const HEAD_POSITIONS: i64 = 2048;

pub fn agrees(fused: &Fused, stage: &Stage) -> Result<bool> {
    Ok(norms_agree(fused, stage)? && heads_agree(fused, stage)? && gates_agree(fused, stage)?)
}

fn random_scale(stage: &Stage, width: usize) -> Result<WeightAndBias> {
    let kind = if has_wide_scale(stage.model.norm.kind) { Kind::Float } else { stage.kind };
    let weight = Tensor::f_randn([width as i64], (kind, stage.device.torch()))?;
    // The kernels read weights early, as if nothing could still be writing them.
    stage.device.synchronize()?;
    Ok(WeightAndBias { weight, bias: None })
}

fn norms_agree(fused: &Fused, stage: &Stage) -> Result<bool> {
    let scale = random_scale(stage, stage.model.hidden)?;
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for count in ROW_COUNTS {
        for trial in 0..(MEANS + count - 1) / count {
            let random = || Tensor::f_randn([count, stage.model.hidden as i64], stage.options());
            let (residual, delta) = (random()?, random()?);
            let sum = residual.f_add(&delta)?;
            let expected = mean_square(&sum.f_to_kind(Kind::Float)?)?;
            let means = Some(expected.f_empty_like()?);
            let Some(result) =
                fused.add_and_normalize(&residual, &Some(delta), &scale.weight, &means)?
            else {
                break;
            };
            if trial == 0
                && !(result.sum.f_equal(&sum)?
                    && result.output.f_equal(&normalize(&sum, stage.model.norm, &scale)?)?)
            {
                return Ok(false);
            }
            ours.extend(means);
            theirs.push(expected);
        }
    }
    Ok(ours.is_empty() || Tensor::f_cat(&ours, 0)?.f_equal(&Tensor::f_cat(&theirs, 0)?)?)
}

fn heads_agree(fused: &Fused, stage: &Stage) -> Result<bool> {
    let Some(head_dim) = fused.head_dim else { return Ok(true) };
    let scales = [random_scale(stage, head_dim)?, random_scale(stage, head_dim)?];
    let scales = (head_dim == NORMED_HEAD_DIM).then_some(&scales);
    let random =
        |shape: &[i64]| Tensor::f_randn([shape, &[head_dim as i64]].concat(), stage.options());
    let cos_sin = CosSin { cos: random(&[HEAD_POSITIONS])?, sin: random(&[HEAD_POSITIONS])? };
    let qkv = [
        random(&[2, HEAD_POSITIONS, 6])?,
        random(&[2, HEAD_POSITIONS, 2])?,
        random(&[2, HEAD_POSITIONS, 2])?,
    ];
    let expected = |which: usize| {
        let normed = scales
            .map(|scales| normalize(&qkv[which], stage.model.norm, &scales[which]))
            .transpose()?;
        cos_sin.apply(&normed.as_ref().unwrap_or(&qkv[which]).f_transpose(1, 2)?)
    };
    let (queries, stored) =
        (expected(0)?, Tensor::f_stack(&[expected(1)?, qkv[2].f_transpose(1, 2)?], 0)?);

    let cache = stored.f_zeros_like()?.f_contiguous()?;
    let cache_info = stage.device.upload([0, Address::of(&cache).into(), HEAD_POSITIONS])?;
    let weights = scales.map(|scales| scales.each_ref().map(|scale| &scale.weight));
    fused.rotate_and_store(&qkv, weights, &cos_sin, &cache_info, 0)?;
    Ok(qkv[0].f_transpose(1, 2)?.f_equal(&queries)? && cache.f_equal(&stored)?)
}

/// Compares on every finite value of the dtype.
fn gates_agree(fused: &Fused, stage: &Stage) -> Result<bool> {
    let every: Vec<i16> = (i16::MIN..=i16::MAX).collect();
    let every =
        Tensor::f_from_slice(&every)?.f_to(stage.device.torch())?.f_view_dtype(stage.kind)?;
    let mut gate = every.f_nan_to_num(0.0, None, None)?;
    let up = gate.f_rand_like()?;
    let expected = activate(&gate, Activation::Silu)?.f_mul(&up)?;
    Ok(fused.silu_and_mul(&mut gate, &up)? && gate.f_equal(&expected)?)
}
