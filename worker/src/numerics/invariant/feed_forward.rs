//! The weights of a layer's MLP and of its experts.

use crynux_protocol::description::{self, Join, Part, TensorId};
use crynux_protocol::plan::LayerShard;
use tch::Tensor;

use super::host_experts::{HostSegment, load_matrices};
use super::layer::{LayerLoader, Linear, Params};
use crate::error::Result;
use crate::weights::Rows;

pub struct Mlp {
    /// In a gated MLP, the gate's rows and then as many of `up`.
    pub up: Linear,
    pub down: Linear,
}

pub struct Experts {
    pub router: Router,
    /// Each has what an [`Mlp`]'s has, for every expert. Their biases follow each other.
    pub up: Linear,
    pub down: Linear,
    pub norms: Option<ExpertNorms>,
    /// The weights that `up` and `down` have no room for.
    pub host: Vec<HostSegment>,
}

pub struct Router {
    /// A row for each expert, and then the shared one's gate, if it has one.
    pub matrix: Linear,
    pub norm: Option<Params>,
    /// In float32.
    pub choice_bias: Option<Tensor>,
    pub expert_scales: Option<Tensor>,
}

/// See [`Join::Normed`].
pub struct ExpertNorms {
    pub input: Params,
    pub result: Params,
    pub shared_result: Params,
}

impl Mlp {
    pub fn load(settings: &description::Mlp, parts: &mut LayerLoader) -> Result<Self> {
        let is_gated = settings.is_gated;
        let up = parts.affine(&[Part::Gate, Part::Up][usize::from(!is_gated)..], is_gated)?;
        Ok(Self { up, down: parts.affine(&[Part::Down], false)? })
    }
}

impl Experts {
    pub fn load(
        settings: &description::Experts,
        shard: &LayerShard,
        parts: &mut LayerLoader,
    ) -> Result<Self> {
        let has_gate = settings.join() == Some(Join::Gated);
        let router = Router {
            matrix: parts
                .affine(&[Part::Router, Part::SharedGate][..1 + usize::from(has_gate)], false)?,
            norm: parts.optional_norm(Part::RouterNorm)?,
            choice_bias: parts.optional(Part::ChoiceBias)?,
            expert_scales: parts.optional(Part::ExpertScales)?,
        };
        let norms = (settings.join() == Some(Join::Normed)).then(|| -> Result<_> {
            Ok(ExpertNorms {
                input: parts.norm(Part::ExpertNorm)?,
                result: parts.norm(Part::ExpertResultNorm)?,
                shared_result: parts.norm(Part::SharedResultNorm)?,
            })
        });
        let of_each = |own: &[Part]| {
            let rows = |part, expert| Rows::all(TensorId::item(parts.layer, part, expert));
            let of_expert = |expert| own.iter().map(|&part| rows(part, expert)).collect();
            Vec::from_iter((0..settings.count).map(of_expert))
        };
        let (up, down) =
            (of_each(&[Part::ExpertGate, Part::ExpertUp]), of_each(&[Part::ExpertDown]));
        let (norms, mut host) = (norms.transpose()?, Vec::new());
        let mut load = |each: &[Vec<Rows>], is_gated| -> Result<_> {
            let bias = Linear::load_bias(&each.concat(), parts.loader)?;
            let weight =
                load_matrices(parts.loader, each, is_gated, shard.host_experts, &mut host)?;
            Ok(Linear { weight, bias })
        };
        Ok(Self { router, norms, up: load(&up, true)?, down: load(&down, false)?, host })
    }
}

/// The factor on the logits of a router's matmul, which its norm leaves out.
pub fn logit_factor(router: &description::Router, hidden: usize) -> f32 {
    if router.has_own_norm { (hidden as f32).sqrt().recip() } else { 1.0 }
}
