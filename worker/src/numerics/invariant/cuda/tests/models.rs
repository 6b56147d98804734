//! The descriptions that the kernels are tested with, and stages of them that have no matrices.

use std::ops::Range;

use crynux_protocol::description::*;
use crynux_protocol::plan::RankPlan;
use tch::{Kind, Tensor};

use super::rows::PAGING;
use crate::device::Device;
use crate::numerics::invariant::common_blocks::CommonBlocks;
use crate::numerics::invariant::feed_forward;
use crate::numerics::invariant::layer::{self, Linear, Params};
use crate::numerics::invariant::mixer;
use crate::numerics::invariant::rope::RopeTable;
use crate::numerics::invariant::stage::Stage;

pub const ROPE: Rope =
    Rope { theta: 1e4, scaling: RopeScaling::None, dimensions: 128, axes: Vec::new() };

/// One layer, as Qwen3 has.
pub fn model(window: Option<usize>) -> Description {
    let attention = Attention {
        heads: 6,
        kv_heads: 2,
        head_dim: 128,
        scale: 0.09,
        window,
        rope: Some(0),
        has_qk_norm: true,
        ..Default::default()
    };
    let mlp = FeedForward::Dense(Mlp::gated(520, Activation::Silu));
    Description {
        layers: vec![Layer::new(Mixer::Attention(attention), mlp)],
        ropes: vec![ROPE],
        ..Description::new(3001, 1304, 4096, Norm { kind: NormKind::Rms, epsilon: 1e-6 })
    }
}

pub fn first_attention(model: &Description) -> Attention {
    *model.attentions().next().unwrap()
}

/// Its layers are linear, the first attention, linear, and the second.
fn hybrid(linear: LinearAttention, attention: [Attention; 2], experts: Experts) -> Description {
    let mixers = attention.into_iter().flat_map(|it| [Mixer::Linear(linear), Mixer::Attention(it)]);
    let layer =
        |it| Layer { has_result_norms: true, ..Layer::new(it, FeedForward::Experts(experts)) };
    Description {
        vocab: 7,
        hidden: 200,
        layers: mixers.map(layer).collect(),
        norm: Norm { kind: NormKind::RmsFromOne, epsilon: 1e-6 },
        embedding_scale: Some(14.14),
        ..model(None)
    }
}

fn linear(key_dim: usize, value_dim: usize, taps: usize) -> LinearAttention {
    let (joins_inputs, joins_beta) = (false, false);
    LinearAttention {
        key_heads: 2,
        value_heads: 4,
        key_dim,
        value_dim,
        taps,
        joins_inputs,
        joins_beta,
    }
}

fn experts([count, active]: [usize; 2], mlp: Mlp, router: Router, join: Option<Join>) -> Experts {
    let shared = join.map(|join| SharedExpert { mlp, join });
    Experts { count, active, mlp, router, shared, is_interleaved: false }
}

/// The options of Qwen3.5, Gemma 3 and Phi-3 at once.
pub fn modern() -> Description {
    let stretch = |by: f64| Vec::from_iter((0..32).map(|pair| 1.0 + by * f64::from(pair)));
    let (short, long) = (stretch(0.1), stretch(2.0));
    let scaling = RopeScaling::Long { short, long, attention_factor: 1.2, original_positions: 64 };
    let axes = (0..32).map(|pair| pair % 3).collect();
    let full =
        Attention { head_dim: 256, scale: 0.06, is_gated: true, ..first_attention(&model(None)) };
    let windowed = Attention { window: Some(40), rope: Some(1), ..full };
    let mlp = Mlp::gated(72, Activation::Silu);
    let experts = experts([40, 3], mlp, Router::SOFTMAX, Some(Join::Gated));
    Description {
        ropes: vec![
            Rope { scaling, dimensions: 64, axes, ..ROPE },
            Rope { theta: 100.0, dimensions: 64, ..ROPE },
        ],
        ..hybrid(linear(128, 64, 4), [full, windowed], experts)
    }
}

/// The other side of each choice, with sizes that fit no vector.
pub fn uneven() -> Description {
    let full = Attention { head_dim: 96, scale: 0.06, ..first_attention(&model(None)) };
    let router = Router { renormalizes: false, ..Router::SOFTMAX };
    let experts = experts([3, 2], Mlp::gated(21, Activation::Silu), router, None);
    Description {
        ropes: vec![Rope { dimensions: 96, ..ROPE }],
        ..hybrid(linear(10, 35, 2), [full, Attention { window: Some(40), ..full }], experts)
    }
}

/// The options of Gemma 4, gpt-oss, GLM-4.5 and Ministral 3 at once.
pub fn mixed() -> Description {
    let common = Attention {
        scale: 0.04,
        has_sinks: true,
        has_value_norm: true,
        sees_whole_pictures: true,
        query_scaling: Some(QueryScaling { beta: 0.3, period: 16 }),
        ..first_attention(&model(None))
    };
    let wide = Attention { kv_heads: 1, head_dim: 512, values_share_projection: true, ..common };
    let narrow = Attention { head_dim: 64, window: Some(40), rope: Some(1), ..common };
    let router = Router {
        scores: Scores::Sigmoid,
        has_own_norm: true,
        has_choice_bias: true,
        groups: Some(ExpertGroups { count: 4, active: 2 }),
        factor: 2.5,
        has_expert_scales: true,
        ..Router::SOFTMAX
    };
    let activation = Activation::ClampedSwiglu { alpha: 1.702, limit: 2.0 };
    let mlp = Mlp { has_bias: true, ..Mlp::gated(72, activation) };
    let scaling = RopeScaling::Proportional { factor: 1.0, pairs: 64 };
    Description {
        ropes: vec![Rope { scaling, dimensions: 512, ..ROPE }, Rope { dimensions: 64, ..ROPE }],
        logit_cap: Some(3.0),
        ..hybrid(
            linear(16, 16, 2),
            [wide, narrow],
            experts([40, 3], mlp, router, Some(Join::Added)),
        )
    }
}

/// All of a model but some query heads, and some value heads of linear attention.
pub fn with_heads(model: &Description, heads: Range<usize>, linear: Range<usize>) -> RankPlan {
    let mut plan = RankPlan::whole(model);
    for (shard, layer) in plan.layer_shards.iter_mut().zip(&model.layers) {
        shard.heads = if layer.attention().is_some() { heads.clone() } else { linear.clone() };
    }
    plan
}

fn no_matrix() -> Linear {
    Linear { weight: Tensor::new().into(), bias: None }
}

pub fn plain_router() -> feed_forward::Router {
    feed_forward::Router { matrix: no_matrix(), norm: None, choice_bias: None, expert_scales: None }
}

/// A stage with no weights.
pub fn bare_stage(device: Device, model: &Description, kind: Kind, shard: RankPlan) -> Stage {
    let no_norm = || Params { weight: Tensor::new(), bias: None };
    let layer = |_| layer::Layer {
        attention_norm: no_norm(),
        mixer: mixer::Mixer {
            qkv: no_matrix(),
            head_norms: None,
            sinks: None,
            linear_attention: None,
            output: no_matrix(),
        },
        mlp_norm: no_norm(),
        mlp: None,
        experts: None,
        result_norms: [None, None],
        output_scale: None,
    };
    let table = |rope| RopeTable::new(rope, device.torch()).unwrap();
    Stage {
        device,
        kind,
        model: model.clone(),
        common: CommonBlocks::of(model).unwrap(),
        peer_shards: vec![shard.clone()],
        shard,
        paging: PAGING,
        embedding: None,
        position_embedding: None,
        rope_tables: model.ropes.iter().map(table).collect(),
        layers: model.layers.iter().map(layer).collect(),
        head: None,
        input_projection: None,
        is_drafter: false,
    }
}

/// The columns of a layer's projections, and of its mixer's result.
pub fn mixer_widths(stage: &Stage, layer: usize) -> [usize; 2] {
    let Ok(shard) = stage.attention(layer) else {
        let linear = stage.linear().unwrap();
        return [linear.channels() + linear.values() + 2 * linear.value_heads, linear.values()];
    };
    let queries = shard.queries() * (1 + usize::from(shard.model.is_gated));
    [
        queries + shard.keys() * (2 - usize::from(shard.model.values_share_projection)),
        shard.queries(),
    ]
}
