//! A mixture of experts. The host never learns what the router chose, except inside libtorch's
//! grouped matmul.

use crynux_protocol::description::{self, Part, TensorId};
use tch::{Kind, Tensor};

use super::layer::LayerLoader;
use super::mlp::Mlp;
use super::parallel::ParallelMatmul;
use super::pass::Phase;
use crate::error::Result;
use crate::nn::{Linear, WeightAndBias, gate_halves, project};

pub struct Experts {
    routing: description::Experts,
    router: WeightAndBias,
    /// `[experts, 2 × intermediate, hidden]`: the gate, and `up` below it.
    gate_up: Tensor,
    /// `[experts, hidden, intermediate]`
    down: Tensor,
    /// The MLP that every token takes, and its gate.
    shared: Option<(Mlp, Linear)>,
}

/// Each token's experts in turn. Both are `[tokens × active]`.
struct Routes {
    experts: Tensor,
    weights: Tensor,
}

impl Experts {
    pub fn load(parts: &mut LayerLoader, routing: description::Experts) -> Result<Self> {
        let layer = parts.layer;
        let mut stack = |of: &[Part]| -> Result<Tensor> {
            let ids = |expert| of.iter().map(move |&part| TensorId::item(layer, part, expert));
            let matrix = parts.loader.stacked((0..routing.count).flat_map(ids))?;
            Ok(matrix.f_view([routing.count as i64, -1, matrix.size2()?.1])?)
        };
        Ok(Self {
            routing,
            gate_up: stack(&[Part::ExpertGate, Part::ExpertUp])?,
            down: stack(&[Part::ExpertDown])?,
            router: parts.matrix(Part::Router)?,
            shared: match routing.shared {
                Some(it) => Some((Mlp::load(parts, it.mlp)?, parts.linear(Part::SharedGate)?)),
                None => None,
            },
        })
    }

    pub fn run(&self, matmuls: &ParallelMatmul, phase: Phase, input: &Tensor) -> Result<Tensor> {
        let mixed = matmuls.sum(self.mix(phase, input)?)?;
        let Some((mlp, gate)) = &self.shared else { return Ok(mixed) };
        let shared = gate.forward(input)?.f_sigmoid()?.f_mul(&mlp.run(matmuls, input)?)?;
        Ok(mixed.f_add(&shared)?)
    }

    /// transformers gathers where we capture: in decoding on a card, unless it is a beam search.
    fn mix(&self, phase: Phase, input: &Tensor) -> Result<Tensor> {
        let routes = self.route(input)?;
        let weighted = match phase {
            Phase::Captured => self.gathered(input, &routes)?,
            Phase::Prefill | Phase::Decode => self.grouped(input, &routes)?,
        };
        let (tokens, hidden) = input.size2()?;
        let sums = weighted.f_view([tokens, -1, hidden])?.f_sum_dim_intlist(1, false, None)?;
        Ok(sums.f_to_kind(input.kind())?)
    }

    fn route(&self, input: &Tensor) -> Result<Routes> {
        let probabilities = project(input, &self.router)?.f_softmax(-1, Kind::Float)?;
        let (mut weights, experts) =
            probabilities.f_topk(self.routing.active as i64, -1, true, true)?;
        if self.routing.router.renormalizes {
            weights = weights.f_div(&weights.f_sum_dim_intlist(-1, true, None)?)?;
        }
        if !self.routing.router.has_wide_weights {
            weights = weights.f_to_kind(input.kind())?;
        }
        Ok(Routes { experts: experts.f_reshape([-1])?, weights: weights.f_reshape([-1])? })
    }

    /// One matmul for each expert, over the routes that lead to it.
    fn grouped(&self, input: &Tensor, routes: &Routes) -> Result<Tensor> {
        let (sorted, order) = routes.experts.f_sort(-1, false)?;
        let every = Tensor::f_arange(self.routing.count as i64, (Kind::Int64, input.device()))?;
        let ends = every.f_bucketize(&sorted, true, true)?;
        let matmul = |input: Tensor, matrices: &Tensor| {
            input.f_internal_grouped_mm(&matrices.f_transpose(1, 2)?, Some(&ends), None, None)
        };
        let tokens = order.f_floor_divide_scalar(self.routing.active as i64)?;
        let inner = gate_halves(
            &matmul(pick(input, &tokens)?, &self.gate_up)?,
            self.routing.mlp.activation,
        )?;
        let results = pick(&matmul(inner, &self.down)?, &order.f_argsort(-1, false)?)?;
        Ok(results.f_mul(&routes.weights.f_unsqueeze(1)?)?)
    }

    /// One matmul for each route, with its own copy of the expert. No shape depends on the routes.
    fn gathered(&self, input: &Tensor, routes: &Routes) -> Result<Tensor> {
        let matmul = |input: Tensor, matrices: &Tensor| -> Result<Tensor> {
            let columns = pick(matrices, &routes.experts)?.f_bmm(&input.f_unsqueeze(2)?)?;
            Ok(columns.f_squeeze_dim(2)?)
        };
        let repeated = input.f_repeat_interleave_self_int(self.routing.active as i64, 0, None)?;
        let inner = gate_halves(&matmul(repeated, &self.gate_up)?, self.routing.mlp.activation)?;
        Ok(matmul(inner, &self.down)?.f_mul(&routes.weights.f_unsqueeze(1)?)?)
    }
}

fn pick(all: &Tensor, indices: &Tensor) -> Result<Tensor> {
    Ok(all.f_index(&[Some(indices)])?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only a card gathers, so no comparison with transformers on the CPU reaches that code.
    #[test]
    fn gathering_and_grouping_differ_only_by_rounding() {
        let random = |shape: &[i64]| {
            let steps = Tensor::arange(shape.iter().product::<i64>(), tch::kind::FLOAT_CPU);
            (steps.square() * 0.37).sin().view(shape)
        };
        let experts = Experts {
            routing: description::Experts {
                count: 6,
                active: 3,
                mlp: description::Mlp::gated(8, description::Activation::Silu),
                router: description::Router::SOFTMAX,
                shared: None,
            },
            router: WeightAndBias { weight: random(&[16, 6]), bias: None },
            gate_up: random(&[6, 16, 16]),
            down: random(&[6, 16, 8]),
            shared: None,
        };
        for tokens in [1, 5] {
            let input = random(&[tokens, 16]);
            let [gathered, grouped] =
                [Phase::Captured, Phase::Decode].map(|phase| experts.mix(phase, &input).unwrap());
            assert!(grouped.abs().mean(None).double_value(&[]) > 0.1);
            assert!(gathered.allclose(&grouped, 1e-4, 1e-4, false));
        }
    }
}
