//! Linear attention: a short convolution, the delta rule and a gated norm.

use crynux_protocol::description::{LinearAttention, Norm, NormKind, Part};
use crynux_protocol::plan::Transformers;
use tch::{Kind, Tensor};

use super::delta_rule::{self, Qkv, Rates};
use super::layer::LayerLoader;
use super::parallel::{ParallelMatmul, into_array};
use super::pass::{Input, Phase};
use super::recurrent_states::{RecurrentState, RecurrentStates};
use super::side_streams::Fork;
use crate::error::Result;
use crate::nn::{Linear, WeightAndBias, normalize};

pub struct GatedDeltaNet {
    pub sizes: LinearAttention,
    /// Which of a task's states is this layer's.
    slot: usize,
    inputs: Projections,
    /// `[channels, 1, taps]`
    conv_weight: Tensor,
    rates: Projections,
    dt_bias: Tensor,
    /// For each head, the log decay per unit of dt: `-exp(A_log)`.
    decay_rate: Tensor,
    norm: WeightAndBias,
    output: Linear,
}

/// The channels and the gate, or beta and the time step.
enum Projections {
    Separate([Linear; 2]),
    /// Each key head has its share of both.
    Joined(Linear),
}

impl GatedDeltaNet {
    pub fn load(parts: &mut LayerLoader, sizes: LinearAttention, slot: usize) -> Result<Self> {
        let taps = parts.stacked(&[Part::QueryConv, Part::KeyConv, Part::ValueConv])?;
        Ok(Self {
            sizes,
            slot,
            inputs: match sizes.joins_inputs {
                true => Projections::Joined(parts.linear(Part::LinearInputs)?),
                false => Projections::Separate([
                    parts.joined(&[Part::LinearQuery, Part::LinearKey, Part::LinearValue])?,
                    parts.linear(Part::LinearGate)?,
                ]),
            },
            conv_weight: taps.f_unsqueeze(1)?,
            rates: match sizes.joins_beta {
                true => Projections::Joined(parts.linear(Part::BetaTimeStep)?),
                false => Projections::Separate([
                    parts.linear(Part::Beta)?,
                    parts.linear(Part::TimeStep)?,
                ]),
            },
            dt_bias: parts.weight(Part::TimeStepBias)?,
            decay_rate: parts.weight(Part::Decay)?.f_to_kind(Kind::Float)?.f_exp()?.f_neg()?,
            norm: WeightAndBias { weight: parts.weight(Part::LinearNorm)?, bias: None },
            output: parts.linear(Part::LinearOutput)?,
        })
    }

    /// Advances the layer's state. Under tensor parallel every rank holds all of it.
    pub fn run(&self, matmuls: &ParallelMatmul, input: &Input, normed: &Tensor) -> Result<Tensor> {
        let (rows, length) = input.tokens.size2()?;
        let project = |matrix: &Linear| -> Result<Tensor> {
            Ok(matmuls.column_parallel(normed, matrix)?.f_view([rows, length, -1])?)
        };
        let each_head = [-1, self.sizes.value_dim as i64];
        // A gate with a matmul of its own is projected beside the delta rule.
        let (channels, gates): (_, Box<dyn Fn() -> Result<Tensor>>) = match &self.inputs {
            Projections::Separate([qkv, gate]) => (project(qkv)?, Box::new(|| project(gate))),
            Projections::Joined(both) => {
                let [channels, gates] = self.split_inputs(&project(both)?)?;
                (channels, Box::new(move || Ok(gates.shallow_clone())))
            }
        };
        let channels = channels.f_transpose(1, 2)?;
        let read = || {
            let read = self.read(matmuls, input, channels, &project)?.f_transpose(1, 2)?;
            let read = read.f_contiguous()?.f_to_kind(normed.kind())?.f_view(each_head)?;
            normalize(&read, Norm { kind: NormKind::Rms, ..matmuls.stage.model.norm }, &self.norm)
        };
        let gate = || Ok(gates()?.f_reshape(each_head)?.f_to_kind(Kind::Float)?.f_silu()?);
        let (read, gate) = matmuls.both(Fork::Outer, read, gate)?;
        let gated = read.f_mul(&gate)?.f_to_kind(normed.kind())?;
        matmuls.column_parallel(&gated.f_view([rows * length, -1])?, &self.output)
    }

    /// The channels and the gates.
    fn split_inputs(&self, all: &Tensor) -> Result<[Tensor; 2]> {
        let LinearAttention { key_dim, value_dim, .. } = self.sizes;
        let values = self.sizes.values_per_key() * value_dim;
        let [query, key, value, gates] =
            self.split_by_key_head(all, [key_dim, key_dim, values, values])?;
        Ok([Tensor::f_cat(&[query, key, value], 2)?, gates])
    }

    /// Takes apart `[rows, positions, width]`, in which each key head has `shares` in turn.
    fn split_by_key_head<const N: usize>(
        &self,
        all: &Tensor,
        shares: [usize; N],
    ) -> Result<[Tensor; N]> {
        let heads = all.f_unflatten(2, [self.sizes.key_heads as i64, -1])?;
        let parts = heads.f_split_with_sizes(shares.map(|share| share as i64).as_slice(), 3)?;
        into_array(parts.iter().map(|part| part.f_flatten(2, 3)).collect::<Result<_, _>>()?)
    }

    /// Writes the tokens into the state, and returns what they read from it.
    fn read(
        &self,
        matmuls: &ParallelMatmul,
        input: &Input,
        channels: Tensor,
        project: &dyn Fn(&Linear) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let RecurrentState { mut conv_state, mut recurrent_state } = input.states.of(self.slot);
        let transformers = matmuls.stage.transformers;
        let vectors = || {
            let qkv = self.heads(match input.phase {
                Phase::Prefill => self.convolve_prompt(transformers, channels, &mut conv_state)?,
                Phase::Decode | Phase::Captured => {
                    self.convolve_token(&channels, &mut conv_state)?
                }
            })?;
            Qkv::new(transformers, input.phase, qkv)
        };
        let rates = || {
            let [beta, dt] = match &self.rates {
                Projections::Separate([beta, dt]) => [project(beta)?, project(dt)?],
                Projections::Joined(both) => {
                    let share = self.sizes.values_per_key();
                    self.split_by_key_head(&project(both)?, [share, share])?
                }
            };
            let dt = dt.f_to_kind(Kind::Float)?;
            let log_decays = self.decay_rate.f_mul(&dt.f_add(&self.dt_bias)?.f_softplus()?)?;
            Rates::new(transformers, beta.f_sigmoid()?, log_decays)
        };
        let (vectors, rates) = matmuls.both(Fork::Inner, vectors, rates)?;
        match input.phase {
            Phase::Prefill => {
                delta_rule::chunked(transformers, vectors, rates, &mut recurrent_state)
            }
            Phase::Decode | Phase::Captured => {
                delta_rule::recurrent(&vectors, &rates, &mut recurrent_state)
            }
        }
    }

    /// cuDNN plans a convolution when it first meets its shape, which should not be in a capture.
    pub fn warm_up(&self, scratch: &RecurrentStates) -> Result<()> {
        let mut conv_state = scratch.of(self.slot).conv_state;
        self.convolve_token(&conv_state.f_narrow(2, 0, 1)?, &mut conv_state).map(drop)
    }

    /// `channels` and the result are `[rows, channels, positions]`.
    fn convolve_prompt(
        &self,
        transformers: Transformers,
        channels: Tensor,
        conv_state: &mut Tensor,
    ) -> Result<Tensor> {
        let (length, taps) = (channels.size3()?.2, self.sizes.taps as i64);
        conv_state.f_copy_(&channels.f_constant_pad_nd([taps - length, 0])?)?;
        // 5.19 convolves the padded state in place of a prompt that is shorter.
        let is_padded = transformers == Transformers::V5_19 && length < taps;
        let (channels, all) = if is_padded { (&*conv_state, taps) } else { (&channels, length) };
        let convolved = self.convolve(channels, taps - 1)?.f_narrow(2, 0, all)?.f_silu()?;
        Ok(convolved.f_narrow(2, all - length, length)?)
    }

    fn convolve_token(&self, channels: &Tensor, conv_state: &mut Tensor) -> Result<Tensor> {
        let all = Tensor::f_cat(&[conv_state, channels], 2)?;
        conv_state.f_copy_(&all.f_narrow(2, 1, self.sizes.taps as i64)?)?;
        Ok(self.convolve(&all, 0)?.f_narrow(2, 1, 1)?.f_silu()?)
    }

    fn convolve(&self, channels: &Tensor, padding: i64) -> Result<Tensor> {
        Ok(channels.f_conv1d(
            &self.conv_weight,
            None::<Tensor>,
            1,
            padding,
            1,
            channels.size3()?.1,
        )?)
    }

    /// Queries, keys and values, each `[rows, positions, value_heads, width]`.
    fn heads(&self, channels: Tensor) -> Result<[Tensor; 3]> {
        let LinearAttention { key_heads, value_heads, key_dim, value_dim, .. } = self.sizes;
        let (rows, _, length) = channels.size3()?;
        let shapes = [(key_heads, key_dim), (key_heads, key_dim), (value_heads, value_dim)];
        let widths = shapes.map(|(heads, width)| (heads * width) as i64);
        let mut qkv = into_array(channels.f_transpose(1, 2)?.f_split_with_sizes(widths, 2)?)?;
        for (flat, (heads, width)) in qkv.iter_mut().zip(shapes) {
            *flat = flat.f_reshape([rows, length, -1, width as i64])?;
            if heads < value_heads {
                *flat = flat.f_repeat_interleave_self_int((value_heads / heads) as i64, 2, None)?;
            }
        }
        Ok(qkv)
    }
}
