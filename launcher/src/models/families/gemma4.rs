//! Gemma 4, whose layers of full attention have heads of another shape than the others.

use crynux_protocol::description::{
    Attention, Description, Experts, Join, Mlp, Norm, NormKind, Rope, Router, SharedExpert,
};
use serde_json::{Map, Value, json};

use super::common::{activation, describe_text_config, layer_types};
use super::registry::{Family, FamilyCompat};
use super::{llama_like, moe, tensor_names};
use crate::models::fields::{
    Fields, MAX_HEAD_DIM, MAX_HEADS, MAX_INTERMEDIATE, MAX_POSITIONS, Unsupported,
};
use crate::models::{rope, vision};

const TEXT_COMPAT: FamilyCompat = FamilyCompat { has_per_layer_config: true, ..FamilyCompat::NONE };

pub const GEMMA4_TEXT: Family = Family {
    model_type: "gemma4_text",
    architectures: ["Gemma4ForCausalLM", "Gemma4TextModel"],
    describe,
    names: tensor_names::NESTED,
    compat: TEXT_COMPAT,
};

pub const GEMMA4: Family = Family {
    model_type: "gemma4",
    architectures: ["Gemma4ForConditionalGeneration", "Gemma4Model"],
    describe: |config| {
        let model = with_placeholders(config, describe)?;
        Ok(Description { vision: vision::gemma4(config, &model)?, ..model })
    },
    names: tensor_names::NESTED,
    compat: FamilyCompat {
        differs_on_device_map: Some(
            "on a device map the stock worker masks Gemma 4's attention as for images",
        ),
        ..TEXT_COMPAT
    },
};

pub const UNIFIED_TEXT: Family = Family {
    model_type: "gemma4_unified_text",
    architectures: ["Gemma4UnifiedForCausalLM", "Gemma4UnifiedTextModel"],
    describe: describe_unified,
    ..GEMMA4_TEXT
};

pub const UNIFIED: Family = Family {
    model_type: "gemma4_unified",
    architectures: ["Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedModel"],
    describe: |config| with_placeholders(config, describe_unified),
    ..GEMMA4
};

/// The language model inside a model of images, video and audio.
fn with_placeholders(
    config: Fields,
    text: fn(Fields) -> Result<Description, Unsupported>,
) -> Result<Description, Unsupported> {
    describe_text_config(config, true, |own| {
        let mut model = text(own)?;
        let token = |id: i64| u32::try_from(id).ok().filter(|&id| (id as usize) < model.vocab);
        let pad = token(own.integer("pad_token_id", 0)?);
        let pad = pad.ok_or_else(|| own.unsupported("pad_token_id", "it must be a token"))?;
        for (key, default) in vision::GEMMA4_PLACEHOLDERS {
            let id = config.0.get(key).map_or(Some(default), Value::as_i64).and_then(token);
            model.embedded_as.extend(id.map(|id| (id, pad)));
        }
        Ok(model)
    })
}

/// The same decoder, which never has experts or per-layer inputs.
fn describe_unified(config: Fields) -> Result<Description, Unsupported> {
    let mut filled = config.with_defaults(json!({
        "max_position_embeddings": 262_144, "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
    }));
    filled.insert("hidden_size_per_layer_input".into(), 0.into());
    filled.remove("enable_moe_block");
    describe(Fields(&filled))
}

fn describe(config: Fields) -> Result<Description, Unsupported> {
    let mut filled = config.with_defaults(json!({
        "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131_072, "tie_word_embeddings": true,
    }));
    filled.remove("rope_parameters");
    reject_unimplemented(config)?;
    let options = Attention { has_value_norm: true, ..llama_like::normed_attention(config)? };
    let mut model = llama_like::describe(Fields(&filled), options)?;
    set_attentions(config, &mut model)?;

    let activation = activation(config, "hidden_activation", "gelu_pytorch_tanh")?;
    llama_like::dense_mlps(&mut model).for_each(|mlp| mlp.activation = activation);
    for layer in &mut model.layers {
        (layer.has_result_norms, layer.has_output_scale) = (true, true);
    }
    if config.flag("enable_moe_block", false)?
        && let Some(&dense) = model.layers[0].mlp()
    {
        model = moe::with_experts(model, experts(config, dense)?, |_| true);
    }
    Ok(Description {
        norm: Norm { kind: NormKind::RmsWide, ..model.norm },
        embedding_scale: Some((model.hidden as f64).sqrt()),
        logit_cap: config.optional_positive("final_logit_softcapping")?,
        needs_transformers_5_19: config.has("per_layer_config"),
        ..model
    })
}

fn reject_unimplemented(config: Fields) -> Result<(), Unsupported> {
    for (key, default, what) in [
        ("hidden_size_per_layer_input", 256, "per-layer inputs"),
        ("num_kv_shared_layers", 0, "shared KV layers"),
    ] {
        if config.integer(key, default)? != 0 {
            let why = format!("{what}, which Gemma 4 E2B and E4B have, are not implemented");
            return Err(config.unsupported(key, why));
        }
    }
    let key = "use_bidirectional_attention";
    if config.optional_text(key)?.is_some_and(|tokens| tokens != "vision") {
        return Err(config.unsupported(key, "attention to text is always causal"));
    }
    config.forbid(&["rope_scaling"], "this model type reads only `rope_parameters`")
}

fn set_attentions(config: Fields, model: &mut Description) -> Result<(), Unsupported> {
    let (layers, max_positions) = (model.layers.len(), model.max_positions);
    let mut is_sliding = layer_types(config, layers, "sliding_attention", 6)?;
    // transformers overrules the configuration here.
    is_sliding[layers - 1] = false;
    llama_like::set_windows(model, config.size("sliding_window", 512, MAX_POSITIONS)?, &is_sliding);
    let sees_whole_pictures = config.get("use_bidirectional_attention").is_some();
    let keys_are_values = config.flag("attention_k_eq_v", false)?;
    let shapes = head_shapes(config, &is_sliding, keys_are_values)?;

    let mut ropes = Vec::new();
    for (attention, shape) in model.attentions_mut().zip(&shapes) {
        let (is_sliding, shape) = (attention.window.is_some(), Fields(shape));
        attention.head_dim = shape.size("head_dim", attention.head_dim, MAX_HEAD_DIM)?;
        attention.kv_heads = shape.size("num_key_value_heads", attention.kv_heads, MAX_HEADS)?;
        llama_like::check_heads(attention)?;
        attention.scale = 1.0;
        attention.values_share_projection = keys_are_values && !is_sliding;
        attention.sees_whole_pictures = sees_whole_pictures && is_sliding;
        let rope = layer_rope(config, is_sliding, max_positions, attention.head_dim)?;
        if !ropes.contains(&rope) {
            ropes.push(rope.clone());
        }
        attention.rope = ropes.iter().position(|known| *known == rope);
    }
    model.ropes = ropes;
    Ok(())
}

/// The sizes that each layer has of its own. transformers 5.19 saves them as `per_layer_config`,
/// and earlier versions as two keys for the layers of full attention.
fn head_shapes(
    config: Fields,
    is_sliding: &[bool],
    keys_are_values: bool,
) -> Result<Vec<Map<String, Value>>, Unsupported> {
    const KEY: &str = "per_layer_config";
    let mut shapes = vec![Map::new(); is_sliding.len()];
    if !config.has(KEY) {
        let head_dim = config.size("global_head_dim", 512, MAX_HEAD_DIM)?;
        let kv_heads = config.optional_size("num_global_key_value_heads", MAX_HEADS)?;
        let kv_heads = kv_heads.filter(|_| keys_are_values);
        for (shape, _) in shapes.iter_mut().zip(is_sliding).filter(|(_, slides)| !**slides) {
            shape.insert("head_dim".into(), head_dim.into());
            shape.extend(kv_heads.map(|heads| ("num_key_value_heads".into(), heads.into())));
        }
    }
    let is_size = |key: &String| key == "head_dim" || key == "num_key_value_heads";
    for (layer, sizes) in config.optional_object(KEY)?.into_iter().flat_map(|all| all.0) {
        let shape = layer.parse().ok().and_then(|layer: usize| shapes.get_mut(layer));
        let sizes = sizes.as_object().filter(|sizes| sizes.keys().all(is_size));
        let why = "it may give only `head_dim` and `num_key_value_heads`, by a layer's number";
        let (shape, sizes) = shape.zip(sizes).ok_or_else(|| config.unsupported(KEY, why))?;
        shape.clone_from(sizes);
    }
    Ok(shapes)
}

fn layer_rope(
    config: Fields,
    is_sliding: bool,
    max_positions: usize,
    head_dim: usize,
) -> Result<Rope, Unsupported> {
    let (layer_type, default) = match is_sliding {
        true => ("sliding_attention", json!({"rope_theta": 1e4})),
        false => (
            "full_attention",
            json!({"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}),
        ),
    };
    let own = config.get("rope_parameters").map_or(&default, |by_type| &by_type[layer_type]);
    if own.get("rope_theta").is_none() {
        let why = format!("it must give a `rope_theta` for {layer_type}");
        return Err(config.unsupported("rope_parameters", why));
    }
    let keys = Map::from_iter([("rope_parameters".into(), own.clone())]);
    let rope = rope::read(Fields(&keys), max_positions, head_dim)?;
    llama_like::require_whole_rotary(&rope, head_dim)?;
    Ok(rope)
}

fn experts(config: Fields, dense: Mlp) -> Result<Experts, Unsupported> {
    let intermediate = config.size("moe_intermediate_size", 0, MAX_INTERMEDIATE)?;
    let mlp = Mlp { intermediate, ..dense };
    Ok(Experts {
        router: Router {
            has_own_norm: true,
            has_expert_scales: true,
            has_wide_weights: true,
            ..Router::SOFTMAX
        },
        shared: Some(SharedExpert { mlp: dense, join: Join::Normed }),
        ..moe::read_keys(config, ("num_experts", 0), ("top_k_experts", 0), mlp)?
    })
}
