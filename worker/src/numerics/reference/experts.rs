//! A mixture of experts and its shared expert. The host never learns what the router chose, except
//! inside libtorch's grouped matmul.

use crynux_protocol::description::{self, Join, Part};
use tch::Tensor;

use super::expert_mlps::ExpertMlps;
use super::layer::LayerLoader;
use super::mlp::Mlp;
use super::parallel::ParallelMatmul;
use super::pass::Phase;
use super::router::Router;
use crate::error::Result;
use crate::nn::{Linear, WeightAndBias, normalize};

pub struct Experts {
    router: Router,
    mlps: ExpertMlps,
    shared: Option<(Mlp, SharedJoin)>,
}

/// A [`Join`] with its weights.
enum SharedJoin {
    Added,
    Gated(Linear),
    Normed { input: WeightAndBias, result: WeightAndBias, shared_result: WeightAndBias },
}

impl Experts {
    pub fn load(parts: &mut LayerLoader, settings: description::Experts) -> Result<Self> {
        let shared = settings.shared.map(|shared| -> Result<_> {
            Ok((Mlp::load(parts, shared.mlp)?, SharedJoin::load(parts, shared.join)?))
        });
        Ok(Self {
            shared: shared.transpose()?,
            router: Router::load(parts, &settings)?,
            mlps: ExpertMlps::load(parts, &settings)?,
        })
    }

    /// `normed` is the layer's norm of `residual`.
    pub fn run(
        &self,
        matmuls: &ParallelMatmul,
        phase: Phase,
        residual: &Tensor,
        normed: &Tensor,
    ) -> Result<Tensor> {
        let model = &matmuls.stage.model;
        let routes =
            self.router.route(if self.router.has_own_norm() { residual } else { normed })?;
        let mix = |input: &Tensor| {
            let mixed = self.mlps.mix(phase, input, &routes)?;
            if model.experts_in_tp_plan { matmuls.sum(mixed) } else { Ok(mixed) }
        };
        let Some((mlp, join)) = &self.shared else { return mix(normed) };
        let shared = || mlp.run(matmuls, normed);
        let (mixed, shared) = match join {
            SharedJoin::Added => (mix(normed)?, shared()?),
            SharedJoin::Gated(gate) => {
                (mix(normed)?, gate.forward(normed)?.f_sigmoid()?.f_mul(&shared()?)?)
            }
            SharedJoin::Normed { input, result, shared_result } => {
                let mixed = mix(&normalize(residual, model.norm, input)?)?;
                let mixed = normalize(&mixed, model.norm, result)?;
                (mixed, normalize(&shared()?, model.norm, shared_result)?)
            }
        };
        Ok(mixed.f_add(&shared)?)
    }
}

impl SharedJoin {
    fn load(parts: &mut LayerLoader, join: Join) -> Result<Self> {
        Ok(match join {
            Join::Added => Self::Added,
            Join::Gated => Self::Gated(parts.linear(Part::SharedGate)?),
            Join::Normed => Self::Normed {
                input: parts.norm(Part::ExpertNorm)?,
                result: parts.norm(Part::ExpertResultNorm)?,
                shared_result: parts.norm(Part::SharedResultNorm)?,
            },
        })
    }
}
