//! The MLPs of a layer's experts, stacked as transformers holds them, since libtorch picks its
//! kernels by their strides.

use crynux_protocol::description::{Activation, Experts, Part, TensorId};
use tch::{Kind, Tensor};

use super::layer::LayerLoader;
use super::pass::Phase;
use super::router::Routes;
use crate::error::Result;
use crate::nn::{gate, gate_halves};

pub struct ExpertMlps {
    active: i64,
    activation: Activation,
    gate_up: Stack,
    down: Stack,
}

/// One matrix of every expert.
struct Stack {
    layout: StackLayout,
    matrices: Tensor,
    /// `[experts, outputs]`
    biases: Option<Tensor>,
}

#[derive(Clone, Copy, PartialEq)]
enum StackLayout {
    /// `[experts, outputs, inputs]`, with all of the gate's outputs before those of `up`.
    Halves,
    /// gpt-oss's `[experts, inputs, outputs]`, in which the gate's outputs alternate with `up`'s.
    Interleaved,
}

impl ExpertMlps {
    pub fn load(parts: &mut LayerLoader, settings: &Experts) -> Result<Self> {
        Ok(Self {
            active: settings.active as i64,
            activation: settings.mlp.activation,
            gate_up: Stack::load(parts, settings, &[Part::ExpertGate, Part::ExpertUp])?,
            down: Stack::load(parts, settings, &[Part::ExpertDown])?,
        })
    }

    /// transformers gathers where we capture: in decoding on a card, unless it is a beam search.
    pub fn mix(&self, phase: Phase, input: &Tensor, routes: &Routes) -> Result<Tensor> {
        let results = match phase {
            Phase::Captured => self.gathered(input, &routes.experts)?,
            Phase::Prefill | Phase::Decode => self.grouped(input, &routes.experts)?,
        };
        let weighted = results.f_mul(&routes.weights.f_unsqueeze(1)?)?;
        drop(results);
        let (tokens, hidden) = input.size2()?;
        let sums = weighted.f_view([tokens, -1, hidden])?.f_sum_dim_intlist(1, false, None)?;
        Ok(sums.f_to_kind(input.kind())?)
    }

    /// One matmul for each expert, over the routes that lead to it.
    fn grouped(&self, input: &Tensor, experts: &Tensor) -> Result<Tensor> {
        let (sorted, order) = experts.f_sort(-1, false)?;
        let count = self.down.matrices.size3()?.0;
        let every = Tensor::f_arange(count, (Kind::Int64, input.device()))?;
        let ends = every.f_bucketize(&sorted, true, true)?;
        let tokens = order.f_floor_divide_scalar(self.active)?;
        let inner =
            self.activate(self.gate_up.grouped(pick(input, &tokens)?, &sorted, &ends)?)?;
        pick(&self.down.grouped(inner, &sorted, &ends)?, &order.f_argsort(-1, false)?)
    }

    /// One matmul for each route, with its own copy of the expert. No shape depends on the routes.
    fn gathered(&self, input: &Tensor, experts: &Tensor) -> Result<Tensor> {
        let repeated = input.f_repeat_interleave_self_int(self.active, 0, None)?;
        self.down.gathered(self.activate(self.gate_up.gathered(repeated, experts)?)?, experts)
    }

    fn activate(&self, both: Tensor) -> Result<Tensor> {
        let every_other = |first| both.f_slice(1, first, None, 2);
        match self.gate_up.layout {
            StackLayout::Halves => gate_halves(&both, self.activation),
            StackLayout::Interleaved => gate(&every_other(0)?, &every_other(1)?, self.activation),
        }
    }
}

impl Stack {
    fn load(parts: &mut LayerLoader, settings: &Experts, of: &[Part]) -> Result<Self> {
        let (layer, count, joined) = (parts.layer, settings.count as i64, of.len() as i64);
        let ids = |expert| of.iter().map(move |&part| TensorId::item(layer, part, expert));
        let every = || (0..settings.count).flat_map(ids);
        let biases = every().map(|id| TensorId { bias: true, ..id });
        let biases = settings.mlp.has_bias.then(|| parts.loader.stacked(biases)).transpose()?;
        let biases = biases.map(|flat| flat.f_view([count, -1])).transpose()?;
        let rows = parts.loader.stacked(every())?;
        let inputs = rows.size2()?.1;
        let matrices = rows.f_view([count, -1, inputs])?;
        if !settings.is_interleaved {
            return Ok(Self { layout: StackLayout::Halves, matrices, biases });
        }
        // One expert at a time, so that little is copied aside.
        for matrix in matrices.f_unbind(0)? {
            let by_input = matrix.f_view([joined, -1, inputs])?.f_permute([2, 1, 0])?;
            matrix.f_view(-1)?.f_copy_(&by_input.f_contiguous()?.f_view(-1)?)?;
        }
        let interleave = |all: Tensor| all.f_view([count, joined, -1])?.f_mt()?.f_flatten(1, 2);
        Ok(Self {
            layout: StackLayout::Interleaved,
            matrices: matrices.f_view([count, inputs, -1])?,
            biases: biases.map(interleave).transpose()?,
        })
    }

    /// `experts` are sorted, and `ends` says where the rows of each end.
    fn grouped(&self, input: Tensor, experts: &Tensor, ends: &Tensor) -> Result<Tensor> {
        let matrices = match self.layout {
            StackLayout::Halves => self.matrices.f_transpose(1, 2)?,
            StackLayout::Interleaved => self.matrices.shallow_clone(),
        };
        let product = input.f_internal_grouped_mm(&matrices, Some(ends), None, None)?;
        drop(input);
        self.add_biases(product, experts)
    }

    fn gathered(&self, input: Tensor, experts: &Tensor) -> Result<Tensor> {
        let matrices = pick(&self.matrices, experts)?;
        let product = match self.layout {
            StackLayout::Halves => matrices.f_bmm(&input.f_unsqueeze(2)?)?.f_squeeze_dim(2)?,
            StackLayout::Interleaved => input.f_unsqueeze(1)?.f_bmm(&matrices)?.f_squeeze_dim(1)?,
        };
        self.add_biases(product, experts)
    }

    fn add_biases(&self, mut product: Tensor, experts: &Tensor) -> Result<Tensor> {
        match &self.biases {
            Some(biases) => Ok(product.f_add_(&pick(biases, experts)?)?),
            None => Ok(product),
        }
    }
}

fn pick(all: &Tensor, indices: &Tensor) -> Result<Tensor> {
    Ok(all.f_index(&[Some(indices)])?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random(shape: &[i64]) -> Tensor {
        let steps = Tensor::arange(shape.iter().product::<i64>(), tch::kind::FLOAT_CPU);
        (steps.square() * 0.37).sin().view(shape)
    }

    /// Only a card gathers, so no comparison with transformers on the CPU reaches that code.
    #[test]
    fn gathering_and_grouping_differ_only_by_rounding() {
        for layout in [StackLayout::Halves, StackLayout::Interleaved] {
            let stack = |outputs, inputs| match layout {
                StackLayout::Halves => {
                    Stack { layout, matrices: random(&[6, outputs, inputs]), biases: None }
                }
                StackLayout::Interleaved => Stack {
                    layout,
                    matrices: random(&[6, inputs, outputs]),
                    biases: Some(random(&[6, outputs])),
                },
            };
            let (gate_up, down) = (stack(24, 16), stack(16, 12));
            let mlps = ExpertMlps { active: 3, activation: Activation::Silu, gate_up, down };
            for tokens in [1, 5] {
                let (weights, experts) = random(&[tokens, 6]).topk(3, -1, true, true);
                let routes = Routes { experts: experts.view(-1), weights: weights.view(-1) };
                let [gathered, grouped] = [Phase::Captured, Phase::Decode]
                    .map(|phase| mlps.mix(phase, &random(&[tokens, 16]), &routes).unwrap());
                assert!(grouped.abs().mean(None).double_value(&[]) > 0.1);
                assert!(gathered.allclose(&grouped, 1e-4, 1e-4, false));
            }
        }
    }
}
