//! The towers of Gemma 3 and 4.

use std::path::Path;

use crynux_protocol::description::{Description, Gemma4Tower, Norm, NormKind, TowerKind, Vision};
use serde_json::{Value, json};

use super::tower::{
    KEYS, MAX_PIXELS, MAX_SIDE, SECTION, TowerSchema, axial_theta, describe, image_token,
};
use crate::models::checkpoint::read_json;
use crate::models::config::CONFIG_LIMIT;
use crate::models::fields::{Fields, MAX_POSITIONS, Unsupported};

/// The values of `max_soft_tokens` that Gemma 4's processor takes, and its default.
pub const SOFT_TOKENS: [u64; 5] = [70, 140, 280, 560, 1120];
pub const DEFAULT_SOFT_TOKENS: usize = 280;
/// The keys of the tokens that stand for an image, audio and video, and their defaults.
pub const GEMMA4_PLACEHOLDERS: [(&str, i64); 3] =
    [("image_token_id", 258_880), ("audio_token_id", 258_881), ("video_token_id", 258_884)];

/// `None` if the vocabulary lacks the image token, as that of some text-only conversions does.
pub fn gemma3(config: Fields, text: &Description) -> Result<Option<Vision>, Unsupported> {
    const TOKENS: &str = "mm_tokens_per_image";
    let defaults = json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12,
    });
    let schema = TowerSchema { image_token: 262_144, keys: KEYS, defaults };
    if image_token(config, text, schema.image_token)?.is_none() {
        return Ok(None);
    }
    let tokens = config.size(TOKENS, 256, MAX_POSITIONS)?;
    let across = tokens.isqrt();
    if across * across != tokens {
        return Err(config.unsupported(TOKENS, "it must be a square"));
    }
    let vision = describe(config, text, schema, |tower, vision| {
        let side = match config.get(SECTION) {
            Some(_) => tower.size("image_size", 224, MAX_PIXELS)? / vision.patch,
            // The default tower has fewer patches than tokens, and no checkpoint has it.
            None => across,
        };
        if side == 0 || !side.is_multiple_of(across) {
            let why = format!("its {side} patches a side cannot be pooled into {across} tokens");
            return Err(tower.unsupported("image_size", why));
        }
        vision.merge = side / across;
        vision.norm.epsilon = tower.positive("layer_norm_eps", Some(1e-6))?;
        Ok(TowerKind::Siglip { side })
    });
    vision.map(Some)
}

/// `None` without a `vision_config`, when transformers builds no tower either.
pub fn gemma4(config: Fields, text: &Description) -> Result<Option<Vision>, Unsupported> {
    if config.get(SECTION).is_none() {
        return Ok(None);
    }
    let [image, audio, video] =
        GEMMA4_PLACEHOLDERS.map(|(key, default)| config.integer(key, default));
    let schema = TowerSchema {
        image_token: image?,
        keys: [KEYS[0], KEYS[1], KEYS[2], "hidden_activation"],
        defaults: json!({
            "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16,
            "num_attention_heads": 12,
        }),
    };
    let (audio_token, video_token) = (audio?, video?);
    let vision = describe(config, text, schema, |tower, vision| {
        for (key, default, needed) in
            [("head_dim", 64, vision.head_dim()), ("num_key_value_heads", 12, vision.heads)]
        {
            if tower.integer(key, default)? != needed as i64 {
                return Err(tower.unsupported(key, format!("in this tower it must be {needed}")));
            }
        }
        if tower.flag("use_clipped_linears", false)? {
            return Err(tower.unsupported("use_clipped_linears", "clipping is not implemented"));
        }
        vision.merge = tower.size("pooling_kernel_size", 3, MAX_SIDE)?;
        if vision.merge == 1 {
            return Err(tower.unsupported("pooling_kernel_size", "it must be at least 2"));
        }
        let epsilon = tower.positive("rms_norm_eps", Some(1e-6))?;
        (vision.norm, vision.attention_scale) = (Norm { kind: NormKind::RmsWide, epsilon }, 1.0);
        Ok(TowerKind::Gemma4(Gemma4Tower {
            positions: tower.size("position_embedding_size", 10_240, MAX_POSITIONS)?,
            theta: axial_theta(tower, 100.0)?,
            max_tokens: DEFAULT_SOFT_TOKENS,
            standardizes: tower.flag("standardize", false)?,
            audio_token,
            video_token,
        }))
    });
    vision.map(Some)
}

/// Only Gemma 4's image processor says how many tokens a picture has, which the plan must know.
/// Errors in its files are left to the first image.
pub fn fit_to_processor(vision: &mut Vision, folder: &Path) {
    let TowerKind::Gemma4(tower) = &mut vision.design else { return };
    let read = |name| read_json::<Value>(&folder.join(name), CONFIG_LIMIT).ok();
    let nested = read("processor_config.json").and_then(|it| it.get("image_processor").cloned());
    let settings = nested.filter(Value::is_object).or_else(|| read("preprocessor_config.json"));
    let tokens = settings.and_then(|settings| settings.get("max_soft_tokens")?.as_u64());
    if let Some(tokens) = tokens.filter(|tokens| SOFT_TOKENS.contains(tokens)) {
        tower.max_tokens = tokens as usize;
    }
}
