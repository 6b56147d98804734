//! A tiny random Llama whose sizes both two and three ranks divide.

use std::fs;

use crynux_tests::{Random, f32_safetensors};
use serde_json::json;
use tempfile::TempDir;

pub const VOCAB: usize = 384;
const HIDDEN: usize = 192;
const INTERMEDIATE: usize = 384;
const LAYERS: usize = 3;
const HEADS: usize = 12;
const KV_HEADS: usize = 6;

pub fn write(random: &mut Random) -> TempDir {
    let tensors = tensors().into_iter().map(|(name, shape)| (name + ".weight", shape));
    let weights = f32_safetensors(tensors, |_, shape| {
        let centre = if shape.len() == 1 { 1.0 } else { 0.0 };
        centre + 0.3 * (random.fraction() - 0.5)
    });
    let config = json!({
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 512,
        "tie_word_embeddings": false,
    });

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("model.safetensors"), weights).unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn tensors() -> Vec<(String, Vec<usize>)> {
    let keys = HIDDEN / HEADS * KV_HEADS;
    let layer = |index| {
        [
            ("input_layernorm", vec![HIDDEN]),
            ("self_attn.q_proj", vec![HIDDEN, HIDDEN]),
            ("self_attn.k_proj", vec![keys, HIDDEN]),
            ("self_attn.v_proj", vec![keys, HIDDEN]),
            ("self_attn.o_proj", vec![HIDDEN, HIDDEN]),
            ("post_attention_layernorm", vec![HIDDEN]),
            ("mlp.gate_proj", vec![INTERMEDIATE, HIDDEN]),
            ("mlp.up_proj", vec![INTERMEDIATE, HIDDEN]),
            ("mlp.down_proj", vec![HIDDEN, INTERMEDIATE]),
        ]
        .map(|(name, shape)| (format!("model.layers.{index}.{name}"), shape))
    };
    let ends = [
        ("model.embed_tokens".into(), vec![VOCAB, HIDDEN]),
        ("model.norm".into(), vec![HIDDEN]),
        ("lm_head".into(), vec![VOCAB, HIDDEN]),
    ];
    (0..LAYERS).flat_map(layer).chain(ends).collect()
}
