//! The decoder that most families share: RMSNorm, RoPE and a gated MLP.

use crynux_protocol::description::{Biases, Description, Layer, Layout, Norm, NormKind, Positions};

use super::common::{activation, attention_scale};
use crate::models::fields::{
    Fields, MAX_HEAD_DIM, MAX_HEADS, MAX_HIDDEN, MAX_INTERMEDIATE, MAX_LAYERS, MAX_POSITIONS,
    MAX_VOCAB, Unsupported,
};
use crate::models::rope;

/// The description before a family adds its biases, sliding windows and QK norm. Absent keys mean
/// what they do for Llama, so a family first fills in its own defaults.
pub fn describe(config: Fields) -> Result<Description, Unsupported> {
    let model = describe_partial_rotary(config)?;
    match model.rope() {
        Some(rope) if rope.dimensions < model.head_dim => Err(Unsupported::new(
            "a `partial_rotary_factor` below 1",
            "this model type applies RoPE to the whole head",
        )),
        _ => Ok(model),
    }
}

pub fn describe_partial_rotary(config: Fields) -> Result<Description, Unsupported> {
    let hidden = config.size("hidden_size", 4096, MAX_HIDDEN)?;
    let heads = config.size("num_attention_heads", 32, MAX_HEADS)?;
    let kv_heads = config.nullable_size("num_key_value_heads", heads, MAX_HEADS)?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        let what = format!("sharing {kv_heads} KV heads among {heads} attention heads");
        return Err(Unsupported::new(what, "`num_key_value_heads` must divide the heads"));
    }
    let head_dim = config.optional_size("head_dim", MAX_HEAD_DIM)?;
    let head_dim = head_dim.unwrap_or(hidden / heads);
    if !(2..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(2) {
        let why = format!("it must be an even number from 2 to {MAX_HEAD_DIM}");
        return Err(Unsupported::new(format!("a head size of {head_dim}"), why));
    }
    let max_positions = config.size("max_position_embeddings", 2048, MAX_POSITIONS)?;
    let layer = Layer::plain(attention_scale(head_dim));
    let tied_head = config.flag("tie_word_embeddings", false)?;
    Ok(Description {
        family: config.text("model_type", Some(""))?.into(),
        vocab: config.size("vocab_size", 32_000, MAX_VOCAB)?,
        hidden,
        intermediate: config.size("intermediate_size", 11_008, MAX_INTERMEDIATE)?,
        heads,
        kv_heads,
        head_dim,
        max_positions,
        layers: vec![layer; config.size("num_hidden_layers", 32, MAX_LAYERS)?],
        norm: Norm { kind: NormKind::Rms, epsilon: config.positive("rms_norm_eps", Some(1e-6))? },
        result_norms: false,
        embedding_scale: None,
        positions: Positions::Rotary(rope::read(config, max_positions, head_dim)?),
        window_rope: None,
        activation: activation(config, "hidden_act", "silu")?,
        gated_mlp: true,
        layout: Layout::Linear,
        qk_norm: false,
        gated_attention: false,
        biases: Biases::default(),
        linear_attention: None,
        experts: None,
        vision: None,
        formats: Default::default(),
        bitsandbytes: None,
        tied_head,
        is_prediction_head: false,
        has_tp_plan: true,
        head_in_tp_plan: true,
        declares_tied_head: tied_head,
    })
}

/// Biases on all four attention projections, or on none.
pub fn attention_biases(config: Fields) -> Result<Biases, Unsupported> {
    let biased = config.flag("attention_bias", false)?;
    Ok(Biases { qkv: biased, attention_output: biased, mlp: false })
}

/// For families in which every layer has the sliding window, or none does.
pub fn with_uniform_window(
    config: Fields,
    mut model: Description,
) -> Result<Description, Unsupported> {
    config.forbid(&["layer_types"], "all layers of this model type are alike")?;
    let window = config.optional_size("sliding_window", MAX_POSITIONS)?;
    model.layers.iter_mut().for_each(|layer| layer.window = window);
    Ok(model)
}
