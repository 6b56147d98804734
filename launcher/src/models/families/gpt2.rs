//! GPT-2.

use crynux_protocol::description::{
    Attention, Description, FeedForward, Layer, Layout, Mixer, Mlp, Norm, NormKind,
};

use super::common::{activation, attention_scale, forbid_sliding_window, require_divisible_heads};
use super::registry::{Family, FamilyCompat};
use super::tensor_names;
use crate::models::fields::{
    Fields, MAX_HEADS, MAX_HIDDEN, MAX_INTERMEDIATE, MAX_LAYERS, MAX_POSITIONS, MAX_VOCAB,
    Unsupported,
};

pub const GPT2: Family = Family {
    model_type: "gpt2",
    architectures: ["GPT2LMHeadModel", "GPT2Model"],
    describe,
    names: tensor_names::GPT2,
    compat: FamilyCompat::NONE,
};

// `reorder_and_upcast_attn` is not read: it only changes eager attention, and this is sdpa.
fn describe(config: Fields) -> Result<Description, Unsupported> {
    forbid_sliding_window(config)?;
    // The names that other families use are aliases here, and take precedence.
    let size = |own, alias, default, limit| {
        config.size(if config.has(alias) { alias } else { own }, default, limit)
    };
    let hidden = size("n_embd", "hidden_size", 768, MAX_HIDDEN)?;
    let heads = size("n_head", "num_attention_heads", 12, MAX_HEADS)?;
    let head_dim = hidden / heads;

    let scaled = config.flag("scale_attn_weights", true)?;
    let scale = if scaled { attention_scale(head_dim) } else { 1.0 };
    let by_depth = config.flag("scale_attn_by_inverse_layer_idx", false)?;
    let mlp = Mlp {
        intermediate: config.optional_size("n_inner", MAX_INTERMEDIATE)?.unwrap_or(4 * hidden),
        activation: activation(config, "activation_function", "gelu_new")?,
        is_gated: false,
        has_bias: true,
    };
    let layers = (1..=size("n_layer", "num_hidden_layers", 12, MAX_LAYERS)?).map(|depth| {
        let attention = Attention {
            heads,
            kv_heads: heads,
            head_dim,
            scale: if by_depth { scale / depth as f64 } else { scale },
            has_qkv_bias: true,
            has_output_bias: true,
            ..Attention::default()
        };
        Layer::new(Mixer::Attention(attention), FeedForward::Dense(mlp))
    });
    let epsilon = config.positive("layer_norm_epsilon", Some(1e-5))?;
    let vocab = config.size("vocab_size", 50_257, MAX_VOCAB)?;
    let max_positions = size("n_positions", "max_position_embeddings", 1024, MAX_POSITIONS)?;
    let model = Description {
        family: GPT2.model_type.into(),
        layers: layers.collect(),
        has_learned_positions: true,
        layout: Layout::Conv1d,
        tied_head: config.flag("tie_word_embeddings", true)?,
        ..Description::new(vocab, hidden, max_positions, Norm { kind: NormKind::Layer, epsilon })
    };
    require_divisible_heads(&model)?;
    Ok(model)
}
