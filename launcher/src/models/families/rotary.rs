//! The decoder that Llama, Mistral and Qwen share: RMS norms, rotary positions and a gated MLP.

use crynux_protocol::description::{Biases, Description, Layer, Layout, Norm, NormKind, Positions};

use super::family::{activation, attention_scale};
use crate::models::fields::{
    Fields, MAX_HEAD_DIM, MAX_HEADS, MAX_HIDDEN, MAX_INTERMEDIATE, MAX_LAYERS, MAX_POSITIONS,
    MAX_VOCAB, Unsupported,
};
use crate::models::rope;

/// What absent keys mean, where the families differ. `None` follows from the other sizes.
pub struct Defaults {
    pub vocab: usize,
    pub intermediate: usize,
    pub max_positions: usize,
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
}

/// The description before a family adds its biases, windows and head norms.
pub fn describe(config: Fields, defaults: &Defaults) -> Result<Description, Unsupported> {
    let hidden = config.size("hidden_size", 4096, MAX_HIDDEN)?;
    let heads = config.size("num_attention_heads", 32, MAX_HEADS)?;
    let kv_heads = config
        .nullable_size("num_key_value_heads", defaults.kv_heads.unwrap_or(heads), MAX_HEADS)?
        .unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        let what = format!("sharing {kv_heads} KV heads among {heads} attention heads");
        return Err(Unsupported::new(what, "`num_key_value_heads` must divide the heads"));
    }
    let head_dim = config.optional_size("head_dim", MAX_HEAD_DIM)?;
    let head_dim = head_dim.or(defaults.head_dim).unwrap_or(hidden / heads);
    if !(2..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(2) {
        let why = format!("it must be an even number from 2 to {MAX_HEAD_DIM}");
        return Err(Unsupported::new(format!("a head size of {head_dim}"), why));
    }
    let max_positions =
        config.size("max_position_embeddings", defaults.max_positions, MAX_POSITIONS)?;
    let layer = Layer { window: None, attention_scale: attention_scale(head_dim) };
    Ok(Description {
        family: config.text("model_type", None)?.into(),
        vocab: config.size("vocab_size", defaults.vocab, MAX_VOCAB)?,
        hidden,
        intermediate: config.size("intermediate_size", defaults.intermediate, MAX_INTERMEDIATE)?,
        heads,
        kv_heads,
        head_dim,
        max_positions,
        layers: vec![layer; config.size("num_hidden_layers", 32, MAX_LAYERS)?],
        norm: Norm { kind: NormKind::Rms, epsilon: config.positive("rms_norm_eps", Some(1e-6))? },
        positions: Positions::Rotary(rope::read(config, max_positions)?),
        activation: activation(config, "hidden_act", "silu")?,
        gated_mlp: true,
        layout: Layout::Linear,
        qk_norm: false,
        biases: Biases::default(),
        tied_head: config.flag("tie_word_embeddings", false)?,
        has_tp_plan: true,
    })
}

/// Biases on all four attention projections, or on none.
pub fn attention_biases(config: Fields) -> Result<Biases, Unsupported> {
    let biased = config.flag("attention_bias", false)?;
    Ok(Biases { qkv: biased, attention_output: biased, mlp: false })
}

pub fn sliding_window(config: Fields) -> Result<Option<usize>, Unsupported> {
    config.nullable_size("sliding_window", 4096, MAX_POSITIONS)
}
