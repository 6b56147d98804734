//! What checkpoints call each tensor.

use crynux_protocol::description::{Part, TensorId};

#[derive(Debug)]
pub struct Names {
    /// What a model with a head puts before every name but the head's.
    prefix: &'static str,
    layers: &'static str,
    parts: &'static [(Part, &'static str)],
}

pub const LLAMA: Names = Names {
    prefix: "model",
    layers: "layers",
    parts: &[
        (Part::Embedding, "embed_tokens"),
        (Part::AttentionNorm, "input_layernorm"),
        (Part::Query, "self_attn.q_proj"),
        (Part::Key, "self_attn.k_proj"),
        (Part::Value, "self_attn.v_proj"),
        (Part::QueryNorm, "self_attn.q_norm"),
        (Part::KeyNorm, "self_attn.k_norm"),
        (Part::AttentionOutput, "self_attn.o_proj"),
        (Part::MlpNorm, "post_attention_layernorm"),
        (Part::Gate, "mlp.gate_proj"),
        (Part::Up, "mlp.up_proj"),
        (Part::Down, "mlp.down_proj"),
        (Part::FinalNorm, "norm"),
        (Part::Head, "lm_head"),
    ],
};

pub const GPT2: Names = Names {
    prefix: "transformer",
    layers: "h",
    parts: &[
        (Part::Embedding, "wte"),
        (Part::PositionEmbedding, "wpe"),
        (Part::AttentionNorm, "ln_1"),
        (Part::QueryKeyValue, "attn.c_attn"),
        (Part::AttentionOutput, "attn.c_proj"),
        (Part::MlpNorm, "ln_2"),
        (Part::Up, "mlp.c_fc"),
        (Part::Down, "mlp.c_proj"),
        (Part::FinalNorm, "ln_f"),
        (Part::Head, "lm_head"),
    ],
};

impl Names {
    /// The tensor's usual name, then the other that transformers accepts for it.
    pub fn spellings(&self, id: TensorId) -> [String; 2] {
        let named = self.parts.iter().find(|(part, _)| *part == id.part);
        let (_, part) = named.expect("a family names every part that it describes");
        let kind = if id.bias { "bias" } else { "weight" };
        let bare = match id.layer {
            Some(layer) => format!("{}.{layer}.{part}.{kind}", self.layers),
            None => format!("{part}.{kind}"),
        };
        let prefixed = format!("{}.{bare}", self.prefix);
        if id.part == Part::Head { [bare, prefixed] } else { [prefixed, bare] }
    }
}
