//! Tests of reading `vision_config`.

use crynux_protocol::description::Vision;
use serde_json::{Value, json};

use crate::models::ModelConfig;

fn tower(model_type: &str, vision: Value, more: Value) -> Result<Vision, String> {
    let mut config = json!({
        "model_type": model_type,
        "text_config": {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4,
            "vocab_size": 250_000,
            "rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]}},
        "vision_config": vision,
    });
    if ["gemma3", "gemma4", "mistral3"].contains(&model_type) {
        config["text_config"] = json!({
            "hidden_size": 3584, "vocab_size": 262_208, "hidden_size_per_layer_input": 0,
        });
    }
    let config = config.as_object_mut().unwrap();
    config.extend(more.as_object().unwrap().clone());
    let model = ModelConfig::from_json(config).map_err(|error| error.to_string())?;
    Ok(model.description.vision.unwrap())
}

fn parameters(vision: &Vision) -> usize {
    vision.tensors().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
}

/// The counts are those of transformers' modules for the same configurations.
#[test]
fn absent_keys_mean_what_they_do_in_transformers() {
    for (model_type, vision, count, image_token) in [
        ("idefics3", json!({"image_size": 256}), 168_928_128, 128_257),
        ("qwen2_5_vl", Value::Null, 3_083_025_152, 151_655),
        ("qwen3_vl", json!({}), 566_949_104, 151_655),
        ("qwen3_5", json!({"deepstack_visual_indexes": [1]}), 453_650_672, 248_056),
    ] {
        let vision = tower(model_type, vision, json!({})).unwrap();
        assert_eq!((parameters(&vision), vision.image_token), (count, image_token), "{model_type}");
    }
}

/// The counts are those of transformers' towers and projectors.
#[test]
fn the_towers_of_gemma_and_mistral_have_transformers_defaults() {
    let gemma3 = json!({"image_size": 256, "vision_use_head": false});
    for (model_type, vision, count) in [
        ("gemma3", gemma3, 88_596_480),
        ("gemma4", json!({"standardize": true}), 170_118_656),
        ("mistral3", json!({}), 424_200_192),
    ] {
        let vision = tower(model_type, vision, json!({})).unwrap();
        assert_eq!(parameters(&vision), count, "{model_type}");
    }
}

#[test]
fn a_bad_tower_is_refused_by_its_key() {
    for (model_type, key, value) in [
        ("idefics3", "image_size", json!(224)),
        ("idefics3", "image_size", json!(8)),
        ("idefics3", "num_channels", json!(1)),
        ("smolvlm", "patch_size", json!([14, 14])),
        ("smolvlm", "hidden_act", json!("quick_gelu")),
        ("qwen2_5_vl", "window_size", json!(27)),
        ("qwen2_5_vl", "fullatt_block_indexes", json!([-1])),
        ("qwen2_5_vl", "out_hidden_size", json!(2048)),
        ("qwen2_5_vl", "_attn_implementation", json!("eager")),
        ("qwen3_vl", "deepstack_visual_indexes", json!([5, 2])),
        ("qwen3_vl", "deepstack_visual_indexes", json!([27])),
        ("qwen3_vl", "hidden_size", json!(1100)),
        ("qwen3_5", "num_position_embeddings", json!(2000)),
        ("qwen3_5", "depth", json!(0)),
        ("gemma3", "image_size", json!(224)),
        ("gemma4", "use_clipped_linears", json!(true)),
        ("gemma4", "num_key_value_heads", json!(4)),
        ("gemma4", "pooling_kernel_size", json!(1)),
        ("mistral3", "model_type", json!("siglip_vision_model")),
        ("qwen3_5_moe", "spatial_merge_size", Value::Null),
    ] {
        let error = tower(model_type, json!({key: value}), json!({})).unwrap_err();
        assert!(error.starts_with(&format!("`{key}` = {value} in `vision_config`")), "{error}");
    }
    for (key, value) in [("image_token_id", json!(250_000)), ("vision_config", json!([]))] {
        let error = tower("qwen3_vl", json!({}), json!({key: value})).unwrap_err();
        assert!(error.starts_with(&format!("`{key}` = {value} is not")), "{error}");
    }
}
