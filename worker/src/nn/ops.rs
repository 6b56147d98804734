//! Norms, matmuls and activations, each a fixed sequence of libtorch's operations.

use std::f64::consts::PI;

use crynux_protocol::description::{Activation, Norm, NormKind};
use tch::{Kind, Tensor};

use crate::error::Result;

/// A norm's scale, or a matrix seen as `[inputs, outputs]`, with its bias.
pub struct WeightAndBias {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

/// `input` is `[tokens, inputs]`.
pub fn project(input: &Tensor, matrix: &WeightAndBias) -> Result<Tensor> {
    Ok(match &matrix.bias {
        Some(bias) => bias.f_addmm(input, &matrix.weight)?,
        None => input.f_mm(&matrix.weight)?,
    })
}

/// Normalises over the last dimension.
pub fn normalize(input: &Tensor, norm: Norm, scale: &WeightAndBias) -> Result<Tensor> {
    let WeightAndBias { weight, bias } = scale;
    if norm.kind == NormKind::Layer {
        return Ok(input.f_layer_norm(
            weight.size(),
            Some(weight),
            bias.as_ref(),
            norm.epsilon,
            true,
        )?);
    }
    let unit = unit_rms(input, norm.epsilon)?;
    Ok(match norm.kind {
        NormKind::RmsWide | NormKind::RmsFromOne => unit.f_mul(weight)?.f_to_kind(input.kind())?,
        _ => weight.f_mul(&unit.f_to_kind(input.kind())?)?,
    })
}

/// An RMS norm with no scale, in float32.
pub fn unit_rms(input: &Tensor, epsilon: f64) -> Result<Tensor> {
    let wide = input.f_to_kind(Kind::Float)?;
    Ok(wide.f_mul(&mean_square(&wide)?.f_add_scalar(epsilon)?.f_rsqrt()?)?)
}

pub fn mean_square(wide: &Tensor) -> Result<Tensor> {
    Ok(wide.f_pow_tensor_scalar(2)?.f_mean_dim(-1, true, None)?)
}

pub fn activate(input: &Tensor, activation: Activation) -> Result<Tensor> {
    Ok(match activation {
        Activation::Silu => input.f_silu()?,
        Activation::Gelu => input.f_gelu("none")?,
        Activation::GeluTanh => input.f_gelu("tanh")?,
        Activation::Relu => input.f_relu()?,
        Activation::ClampedSwiglu { alpha, limit } => {
            let gate = input.f_clamp_max(limit)?;
            gate.f_mul(&gate.f_mul_scalar(alpha)?.f_sigmoid()?)?
        }
        Activation::GeluNew => {
            let cubic = input.f_add(&input.f_pow_tensor_scalar(3.0)?.f_mul_scalar(0.044715)?)?;
            let step = cubic.f_mul_scalar((2.0 / PI).sqrt())?.f_tanh()?.f_add_scalar(1.0)?;
            input.f_mul_scalar(0.5)?.f_mul(&step)?
        }
    })
}

/// Multiplies the activation of each row's first half by its second.
pub fn gate_halves(both: &Tensor, activation: Activation) -> Result<Tensor> {
    let halves = both.f_chunk(2, -1)?;
    gate(&halves[0], &halves[1], activation)
}

pub fn gate(gate: &Tensor, up: &Tensor, activation: Activation) -> Result<Tensor> {
    let activated = activate(gate, activation)?;
    Ok(match activation {
        Activation::ClampedSwiglu { limit, .. } => {
            up.f_clamp(-limit, limit)?.f_add_scalar(1)?.f_mul(&activated)?
        }
        _ => activated.f_mul(up)?,
    })
}
