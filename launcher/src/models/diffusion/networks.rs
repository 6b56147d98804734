//! Reads each network's `config.json`, with the defaults of diffusers and transformers.

use crynux_protocol::diffusion::{
    AddedConditioning, Clip, Level, SafetyChecker, TextEncoder, Unet, Vae,
};
use serde_json::{Value, json};

use crate::models::Unsupported;
use crate::models::fields::{Fields, MAX_HEADS, MAX_VOCAB};

// The limits lie far above any real pipeline, and keep every byte count within 64 bits.
const MAX_WIDTH: usize = 1 << 15;
const MAX_LEVELS: usize = 6;
const MAX_LAYERS_PER_BLOCK: usize = 8;
const MAX_DEPTH: usize = 64;
const MAX_EDGE: usize = 1 << 10;

/// Rejects any value of these keys but the given one, which is also the default.
fn require_values(config: Fields, settings: Value) -> Result<(), Unsupported> {
    for (key, only) in settings.as_object().into_iter().flatten() {
        let is_same = |value: &Value| match only {
            Value::Number(only) => value.as_f64() == only.as_f64(),
            Value::Bool(false) => value.is_null() || value == only,
            _ => value == only,
        };
        if !config.0.get(key).is_none_or(is_same) {
            return Err(config.unsupported(key, format!("only {only} is implemented")));
        }
    }
    Ok(())
}

/// Requires a size that other networks or keys have already determined.
fn require_size(
    config: Fields,
    key: &str,
    default: usize,
    expected: usize,
) -> Result<(), Unsupported> {
    match config.size(key, default, MAX_WIDTH)? == expected {
        true => Ok(()),
        false => Err(config.unsupported(key, format!("the rest of the pipeline needs {expected}"))),
    }
}

/// Reads a CLIP config. The defaults differ between its text and vision models.
fn clip(config: Fields, default_width: usize, default_heads: usize) -> Result<Clip, Unsupported> {
    let width = config.size("hidden_size", default_width, MAX_WIDTH)?;
    let heads = config.size("num_attention_heads", default_heads, MAX_HEADS)?;
    if !width.is_multiple_of(heads) {
        return Err(config.unsupported("num_attention_heads", "it must divide `hidden_size`"));
    }
    Ok(Clip {
        layers: config.size("num_hidden_layers", 12, MAX_DEPTH)?,
        width,
        heads,
        intermediate: config.size("intermediate_size", 4 * default_width, MAX_WIDTH)?,
        epsilon: config.positive("layer_norm_eps", Some(1e-5))?,
        is_quick: match config.text("hidden_act", Some("quick_gelu"))? {
            "quick_gelu" => true,
            "gelu" => false,
            _ => return Err(config.unsupported("hidden_act", "it must be quick_gelu or gelu")),
        },
    })
}

pub fn encoder(config: Fields, has_projection: bool) -> Result<TextEncoder, Unsupported> {
    let end_token = config.integer("eos_token_id", 49407)?;
    Ok(TextEncoder {
        clip: clip(config, 512, 8)?,
        vocabulary: config.size("vocab_size", 49408, MAX_VOCAB)?,
        positions: config.size("max_position_embeddings", 77, MAX_EDGE)?,
        pooled: has_projection
            .then(|| config.size("projection_dim", 512, MAX_WIDTH))
            .transpose()?,
        // Old configurations say 2, whatever the token is.
        end_token: u32::try_from(end_token).ok().filter(|&token| token != 2),
    })
}

/// `block_out_channels` and `norm_num_groups`.
fn widths(config: Fields, default: &[usize]) -> Result<(Vec<usize>, usize), Unsupported> {
    let key = "block_out_channels";
    let widths: Vec<usize> = config.list(key, "whole numbers")?.unwrap_or_else(|| default.into());
    let groups = config.size("norm_num_groups", 32, MAX_WIDTH)?;
    let fits = |width: &usize| (1..=MAX_WIDTH).contains(width) && width.is_multiple_of(groups);
    if !(1..=MAX_LEVELS).contains(&widths.len()) || !widths.iter().all(fits) {
        let why = format!("it must hold 1 to {MAX_LEVELS} multiples of {groups} up to {MAX_WIDTH}");
        return Err(config.unsupported(key, why));
    }
    Ok((widths, groups))
}

/// One number for all levels, or one for each.
fn per_level(
    config: Fields,
    key: &str,
    default: usize,
    limit: usize,
    levels: usize,
) -> Result<Vec<usize>, Unsupported> {
    if !config.get(key).is_some_and(Value::is_array) {
        return Ok(vec![config.size(key, default, limit)?; levels]);
    }
    let sizes: Vec<usize> = config.list(key, "whole numbers")?.unwrap_or_default();
    if sizes.len() != levels || !sizes.iter().all(|size| (1..=limit).contains(size)) {
        return Err(
            config.unsupported(key, format!("it must hold {levels} numbers from 1 to {limit}"))
        );
    }
    Ok(sizes)
}

/// For each level, whether its block is of another kind than the first of `kinds`.
fn block_kinds(
    config: Fields,
    key: &str,
    kinds: &[&str],
    default: &[bool],
    levels: usize,
) -> Result<Vec<bool>, Unsupported> {
    let read = |name: &String| kinds.iter().position(|kind| kind == name).map(|kind| kind > 0);
    let found: Option<Vec<bool>> = match config.list::<String>(key, "names")? {
        Some(names) => names.iter().map(read).collect(),
        None => Some(default.into()),
    };
    found.filter(|found| found.len() == levels).ok_or_else(|| {
        config
            .unsupported(key, format!("it must name {levels} blocks, each {}", kinds.join(" or ")))
    })
}

pub fn unet(config: Fields, encoders: &[TextEncoder]) -> Result<Unet, Unsupported> {
    let shapes = json!({
        "_class_name": "UNet2DConditionModel", "mid_block_type": "UNetMidBlock2DCrossAttn",
        "act_fn": "silu", "attention_type": "default", "conv_in_kernel": 3, "conv_out_kernel": 3,
        "downsample_padding": 1, "mid_block_scale_factor": 1, "resnet_out_scale_factor": 1,
        "resnet_time_scale_shift": "default", "time_embedding_type": "positional",
        "center_input_sample": false, "dual_cross_attention": false, "resnet_skip_time_act": false,
        "only_cross_attention": false, "mid_block_only_cross_attention": false,
    });
    let extras = json!({
        "class_embed_type": null, "num_class_embeds": null, "class_embeddings_concat": false,
        "encoder_hid_dim": null, "encoder_hid_dim_type": null, "cross_attention_norm": null,
        "num_attention_heads": null, "reverse_transformer_layers_per_block": null,
        "time_embedding_act_fn": null, "timestep_post_act": null,
    });
    [shapes, extras].into_iter().try_for_each(|settings| require_values(config, settings))?;
    let (levels, groups) = levels(config)?;
    let latent_channels = config.size("out_channels", 4, MAX_WIDTH)?;
    require_size(config, "in_channels", 4, latent_channels)?;
    let context_width = encoders.iter().map(|encoder| encoder.clip.width).sum();
    require_size(config, "cross_attention_dim", 1280, context_width)?;
    let time_width = config.optional_size("time_embedding_dim", MAX_WIDTH)?;
    Ok(Unet {
        layers: config.size("layers_per_block", 2, MAX_LAYERS_PER_BLOCK)?,
        latent_channels,
        context_width,
        time_width: time_width.unwrap_or(4 * levels[0].width),
        levels,
        groups,
        epsilon: config.positive("norm_eps", Some(1e-5))?,
        cosines_first: config.flag("flip_sin_to_cos", true)?,
        frequency_shift: config.integer("freq_shift", 0)? as f64,
        stores_matrices: config.flag("use_linear_projection", false)?,
        guidance_width: config.optional_size("time_cond_proj_dim", MAX_WIDTH)?,
        addition: addition(config, encoders.last().and_then(|encoder| encoder.pooled))?,
    })
}

fn levels(config: Fields) -> Result<(Vec<Level>, usize), Unsupported> {
    let (widths, groups) = widths(config, &[320, 640, 1280, 1280])?;
    let count = widths.len();
    // Despite its name, this key holds the number of heads.
    let heads = per_level(config, "attention_head_dim", 8, MAX_HEADS, count)?;
    if !widths.iter().zip(&heads).all(|(width, &heads)| width.is_multiple_of(heads)) {
        return Err(config.unsupported("attention_head_dim", "it must divide `block_out_channels`"));
    }
    let depths = per_level(config, "transformer_layers_per_block", 1, MAX_DEPTH, count)?;
    let kinds = ["DownBlock2D", "CrossAttnDownBlock2D"];
    let down = block_kinds(config, "down_block_types", &kinds, &[true, true, true, false], count)?;
    let kinds = ["UpBlock2D", "CrossAttnUpBlock2D"];
    let up = block_kinds(config, "up_block_types", &kinds, &[false, true, true, true], count)?;
    let level = |index: usize| Level {
        width: widths[index],
        heads: heads[index],
        depth: depths[index],
        attends_down: down[index],
        attends_up: up[count - 1 - index],
    };
    Ok(((0..count).map(level).collect(), groups))
}

fn addition(
    config: Fields,
    pooled: Option<usize>,
) -> Result<Option<AddedConditioning>, Unsupported> {
    let key = "addition_embed_type";
    let Some(pooled_width) = pooled else {
        return config.forbid(&[key], "only an SDXL pipeline has a pooled prompt").map(|()| None);
    };
    if config.optional_text(key)? != Some("text_time") {
        return Err(config.unsupported(key, "in an SDXL pipeline it must be text_time"));
    }
    let number_width = config.size("addition_time_embed_dim", 0, MAX_WIDTH)?;
    let addition = AddedConditioning { pooled_width, number_width };
    require_size(config, "projection_class_embeddings_input_dim", 0, addition.width())?;
    Ok(Some(addition))
}

pub fn vae(config: Fields, unet: &Unet) -> Result<Vae, Unsupported> {
    let settings = json!({
        "_class_name": "AutoencoderKL", "act_fn": "silu", "out_channels": 3,
        "use_post_quant_conv": true, "mid_block_add_attention": true,
    });
    require_values(config, settings)?;
    let (mut widths, groups) = widths(config, &[64])?;
    widths.reverse();
    block_kinds(config, "up_block_types", &["UpDecoderBlock2D"], &[false], widths.len())?;
    let channels = unet.latent_channels;
    require_size(config, "latent_channels", 4, channels)?;
    let scaling = config.positive("scaling_factor", Some(0.18215))?;
    // Only diffusers' SDXL pipeline looks at the latents' statistics and at `force_upcast`.
    let is_xl = unet.addition.is_some();
    let means = config.list::<f64>("latents_mean", "numbers")?;
    let deviations = config.list::<f64>("latents_std", "numbers")?;
    let (means, deviations) = means
        .zip(deviations)
        .filter(|_| is_xl)
        .unwrap_or((vec![0.0; channels], vec![1.0; channels]));
    if means.len() != channels || deviations.len() != channels {
        let why = format!("it and `latents_std` must hold {channels} numbers");
        return Err(config.unsupported("latents_mean", why));
    }
    Ok(Vae {
        widths,
        layers: config.size("layers_per_block", 1, MAX_LAYERS_PER_BLOCK)? + 1,
        groups,
        unscaling: deviations.iter().zip(means).map(|(it, mean)| [it / scaling, mean]).collect(),
        upcasts: is_xl && config.flag("force_upcast", true)?,
    })
}

/// CLIP ViT-L/14, with CLIP's preprocessing.
pub fn default_checker() -> SafetyChecker {
    SafetyChecker {
        clip: Clip {
            layers: 24,
            width: 1024,
            heads: 16,
            intermediate: 4096,
            epsilon: 1e-5,
            is_quick: true,
        },
        shorter_edge: 224,
        edge: 224,
        patch: 14,
        embedding: 768,
        mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
        deviation: [0.268_629_54, 0.261_302_6, 0.275_777_1],
    }
}

pub fn checker(config: Fields) -> Result<SafetyChecker, Unsupported> {
    let older = config.optional_object("vision_config_dict")?;
    let vision = older.or(config.optional_object("vision_config")?);
    let vision =
        vision.ok_or_else(|| config.unsupported("vision_config", "it must be an object"))?;
    require_values(vision, json!({"num_channels": 3}))?;
    let edge = vision.size("image_size", 224, MAX_EDGE)?;
    Ok(SafetyChecker {
        clip: clip(vision, 768, 12)?,
        shorter_edge: edge,
        edge,
        patch: vision.size("patch_size", 32, edge)?,
        embedding: config.size("projection_dim", 512, MAX_WIDTH)?,
        ..default_checker()
    })
}

pub fn preprocessing(config: Fields, checker: SafetyChecker) -> Result<SafetyChecker, Unsupported> {
    let settings = json!({
        "do_resize": true, "resample": 3, "do_center_crop": true, "do_rescale": true,
        "do_normalize": true,
    });
    require_values(config, settings)?;
    if (config.positive("rescale_factor", Some(1.0 / 255.0))? * 255.0 - 1.0).abs() > 1e-9 {
        return Err(config.unsupported("rescale_factor", "it must be 1/255"));
    }
    match config.get("crop_size").and_then(Value::as_object).map(Fields) {
        Some(crop) => ["height", "width"]
            .iter()
            .try_for_each(|key| require_size(crop, key, 0, checker.edge))?,
        None => require_size(config, "crop_size", 224, checker.edge)?,
    }
    let shorter_edge = match config.get("size").and_then(Value::as_object) {
        Some(size) => Fields(size).size("shortest_edge", 0, MAX_EDGE)?,
        None => config.size("size", 224, MAX_EDGE)?,
    };
    if shorter_edge < checker.edge {
        return Err(config.unsupported("size", "it must be at least `crop_size`"));
    }
    let per_channel = |key, default: [f32; 3]| match config.list::<f32>(key, "three numbers")? {
        Some(list) => {
            list.try_into().map_err(|_| config.unsupported(key, "it must hold three numbers"))
        }
        None => Ok(default),
    };
    let mean = per_channel("image_mean", checker.mean)?;
    let deviation = per_channel("image_std", checker.deviation)?;
    Ok(SafetyChecker { shorter_edge, mean, deviation, ..checker })
}
