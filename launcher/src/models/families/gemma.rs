//! Gemma 3, with and without its vision tower.

use crynux_protocol::description::{Description, Norm, NormKind};
use serde_json::{Map, Value, json};

use super::common::{
    activation, attention_scale, describe_text_config, layer_types, require_divisible_heads,
};
use super::registry::{Family, FamilyCompat};
use super::{llama_like, tensor_names};
use crate::models::fields::{Fields, MAX_LAYERS, MAX_POSITIONS, Unsupported};
use crate::models::{rope, vision};

pub const GEMMA3_TEXT: Family = Family {
    model_type: "gemma3_text",
    architectures: ["Gemma3ForCausalLM", "Gemma3TextModel"],
    describe,
    names: tensor_names::LLAMA,
    compat: FamilyCompat::NONE,
};

pub const GEMMA3: Family = Family {
    model_type: "gemma3",
    architectures: ["Gemma3ForConditionalGeneration", "Gemma3Model"],
    describe: describe_with_tower,
    names: tensor_names::NESTED,
    compat: FamilyCompat {
        differs_on_device_map: Some(
            "on a device map the stock worker masks Gemma 3's attention as for images",
        ),
        ..FamilyCompat::NONE
    },
};

fn describe_with_tower(config: Fields) -> Result<Description, Unsupported> {
    let mut model = describe_text_config(config, true, describe)?;
    model.attentions_mut().for_each(|attention| attention.sees_whole_pictures = true);
    Ok(Description { vision: vision::gemma3(config, &model)?, ..model })
}

fn describe(config: Fields) -> Result<Description, Unsupported> {
    config.forbid(
        &["final_logit_softcapping", "attn_logit_softcapping"],
        "soft-capping is not implemented",
    )?;
    if config.get("use_bidirectional_attention") == Some(&Value::Bool(true)) {
        return Err(config.unsupported("use_bidirectional_attention", "attention is always causal"));
    }
    let filled = config.with_defaults(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131_072, "tie_word_embeddings": true,
        "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    }));
    let mut global = filled.clone();
    global.extend(rope_keys(Fields(&filled), "full_attention", "rope_theta", "rope_scaling")?);
    let config = Fields(&global);
    let mut model = llama_like::describe(config, llama_like::normed_attention(config)?)?;
    require_divisible_heads(&model)?;

    let window = config.size("sliding_window", 4096, MAX_POSITIONS)?;
    let scale = attention_scale(config.size("query_pre_attn_scalar", 256, MAX_POSITIONS)?);
    let period = config.size("sliding_window_pattern", 6, MAX_LAYERS)?;
    let is_sliding = layer_types(config, model.layers.len(), "sliding_attention", period)?;
    let local = rope_keys(Fields(&filled), "sliding_attention", "rope_local_base_freq", "")?;
    model.ropes.push(rope::read(Fields(&local), model.max_positions, model.ropes[0].dimensions)?);
    for (attention, is_sliding) in model.attentions_mut().zip(is_sliding) {
        (attention.window, attention.scale) = (is_sliding.then_some(window), scale);
        attention.rope = Some(usize::from(is_sliding));
    }
    let activation = activation(config, "hidden_activation", "gelu_pytorch_tanh")?;
    llama_like::dense_mlps(&mut model).for_each(|mlp| mlp.activation = activation);
    model.layers.iter_mut().for_each(|layer| layer.has_result_norms = true);
    Ok(Description {
        norm: Norm { kind: NormKind::RmsFromOne, ..model.norm },
        embedding_scale: Some((model.hidden as f64).sqrt()),
        ..model
    })
}

/// The RoPE settings of one layer type, as the keys of a model that has only one type.
fn rope_keys(
    config: Fields,
    layer_type: &str,
    theta_key: &str,
    scaling_key: &str,
) -> Result<Map<String, Value>, Unsupported> {
    let by_type = config.optional_object("rope_parameters")?;
    let own = by_type.map(|all| all.optional_object(layer_type)).transpose()?.flatten();
    let sources = own.into_iter().chain(config.optional_object(scaling_key)?);
    let parameters: Map<_, _> = sources.flat_map(|source| source.0.clone()).collect();
    let theta = config.positive(theta_key, None)?;
    let keys = [
        ("rope_parameters", parameters.into()),
        ("rope_scaling", Value::Null),
        ("rope_theta", theta.into()),
    ];
    Ok(keys.into_iter().map(|(key, value)| (key.into(), value)).collect())
}
