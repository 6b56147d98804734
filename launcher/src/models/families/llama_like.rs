//! The decoder that most families share: RMSNorm, RoPE and a gated MLP.

use crynux_protocol::description::{
    Attention, Description, FeedForward, Layer, Mixer, Mlp, Norm, NormKind, Rope,
};

use super::common::{activation, attention_scale};
use crate::models::fields::{
    Fields, MAX_HEAD_DIM, MAX_HEADS, MAX_HIDDEN, MAX_INTERMEDIATE, MAX_LAYERS, MAX_POSITIONS,
    MAX_VOCAB, Unsupported,
};
use crate::models::rope;

/// A model whose layers are all alike. `options` has the attention's biases, norms and so on; its
/// sizes are read here. Absent keys mean what they do for Llama, so a family first fills in its own
/// defaults.
pub fn describe(config: Fields, options: Attention) -> Result<Description, Unsupported> {
    let model = describe_partial_rotary(config, options)?;
    model.attentions().try_for_each(|it| require_whole_rotary(&model.ropes[0], it.head_dim))?;
    Ok(model)
}

pub fn describe_partial_rotary(
    config: Fields,
    options: Attention,
) -> Result<Description, Unsupported> {
    let hidden = config.size("hidden_size", 4096, MAX_HIDDEN)?;
    let heads = config.size("num_attention_heads", 32, MAX_HEADS)?;
    let kv_heads = config.nullable_size("num_key_value_heads", heads, MAX_HEADS)?.unwrap_or(heads);
    let head_dim = config.optional_size("head_dim", MAX_HEAD_DIM)?;
    let head_dim = head_dim.unwrap_or(hidden / heads);
    let max_positions = config.size("max_position_embeddings", 2048, MAX_POSITIONS)?;
    let scale = attention_scale(head_dim);
    let attention = Attention { heads, kv_heads, head_dim, scale, rope: Some(0), ..options };
    check_heads(&attention)?;
    let intermediate = config.size("intermediate_size", 11_008, MAX_INTERMEDIATE)?;
    let mlp = Mlp::gated(intermediate, activation(config, "hidden_act", "silu")?);
    let layer = Layer::new(Mixer::Attention(attention), FeedForward::Dense(mlp));
    let tied_head = config.flag("tie_word_embeddings", false)?;
    let vocab = config.size("vocab_size", 32_000, MAX_VOCAB)?;
    let norm = Norm { kind: NormKind::Rms, epsilon: config.positive("rms_norm_eps", Some(1e-6))? };
    Ok(Description {
        family: config.text("model_type", Some(""))?.into(),
        layers: vec![layer; config.size("num_hidden_layers", 32, MAX_LAYERS)?],
        ropes: vec![rope::read(config, max_positions, head_dim)?],
        tied_head,
        has_tp_plan: true,
        head_in_tp_plan: true,
        experts_in_tp_plan: true,
        declares_tied_head: tied_head,
        ..Description::new(vocab, hidden, max_positions, norm)
    })
}

pub fn check_heads(
    &Attention { heads, kv_heads, head_dim, .. }: &Attention,
) -> Result<(), Unsupported> {
    if !heads.is_multiple_of(kv_heads) {
        let what = format!("sharing {kv_heads} KV heads among {heads} attention heads");
        return Err(Unsupported::new(what, "`num_key_value_heads` must divide the heads"));
    }
    if !(2..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(2) {
        let why = format!("it must be an even number from 2 to {MAX_HEAD_DIM}");
        return Err(Unsupported::new(format!("a head size of {head_dim}"), why));
    }
    Ok(())
}

pub fn require_whole_rotary(rope: &Rope, head_dim: usize) -> Result<(), Unsupported> {
    if rope.dimensions < head_dim {
        let why = "this model type applies RoPE to the whole head";
        return Err(Unsupported::new("a `partial_rotary_factor` below 1", why));
    }
    Ok(())
}

/// Biases on all four attention projections, or on none.
pub fn attention_biases(config: Fields) -> Result<Attention, Unsupported> {
    let is_biased = config.flag("attention_bias", false)?;
    Ok(Attention { has_qkv_bias: is_biased, has_output_bias: is_biased, ..Attention::default() })
}

/// [`attention_biases`], with a norm of each query and key head.
pub fn normed_attention(config: Fields) -> Result<Attention, Unsupported> {
    Ok(Attention { has_qk_norm: true, ..attention_biases(config)? })
}

/// For families in which every layer has the sliding window, or none does.
pub fn with_uniform_window(
    config: Fields,
    mut model: Description,
) -> Result<Description, Unsupported> {
    config.forbid(&["layer_types"], "all layers of this model type are alike")?;
    let window = config.optional_size("sliding_window", MAX_POSITIONS)?;
    model.attentions_mut().for_each(|attention| attention.window = window);
    Ok(model)
}

pub fn set_windows(model: &mut Description, window: usize, is_sliding: &[bool]) {
    for (attention, is_sliding) in model.attentions_mut().zip(is_sliding) {
        attention.window = is_sliding.then_some(window);
    }
}

pub fn dense_mlps(model: &mut Description) -> impl Iterator<Item = &mut Mlp> {
    model.layers.iter_mut().filter_map(|layer| match &mut layer.feed_forward {
        FeedForward::Dense(mlp) => Some(mlp),
        FeedForward::Experts(_) => None,
    })
}
