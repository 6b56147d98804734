//! Reads each vision tower's `vision_config` into a description, with the defaults of transformers.

mod gemma;
mod pixtral;
#[cfg(test)]
mod tests;
mod tower;

use crynux_protocol::description::{Description, NormKind, TowerKind, Vision};
use serde_json::json;

pub use self::gemma::{
    DEFAULT_SOFT_TOKENS, GEMMA4_PLACEHOLDERS, SOFT_TOKENS, fit_to_processor, gemma3, gemma4,
};
pub use self::pixtral::mistral3;
use self::tower::{KEYS, MAX_PIXELS, MAX_SIDE, TowerSchema, blocks, describe};
use super::fields::{Fields, MAX_POSITIONS, Unsupported};

/// The tower of Idefics3 and SmolVLM.
pub fn idefics3(config: Fields, text: &Description) -> Result<Vision, Unsupported> {
    let schema = TowerSchema {
        image_token: 128_257,
        keys: KEYS,
        defaults: json!({"intermediate_size": 3072, "num_hidden_layers": 12, "patch_size": 32}),
    };
    let merge = config.size("scale_factor", 2, MAX_SIDE)?;
    describe(config, text, schema, |tower, vision| {
        let side = tower.size("image_size", 224, MAX_PIXELS)? / vision.patch;
        if side == 0 || !side.is_multiple_of(merge) {
            let why = format!("a `scale_factor` of {merge} cannot merge its {side} patches a side");
            return Err(tower.unsupported("image_size", why));
        }
        vision.merge = merge;
        vision.norm.epsilon = tower.positive("layer_norm_eps", Some(1e-6))?;
        Ok(TowerKind::Tiled { side })
    })
}

pub fn qwen2_5_vl(config: Fields, text: &Description) -> Result<Vision, Unsupported> {
    let defaults = json!({
        "hidden_size": 3584, "intermediate_size": 3420, "depth": 32, "patch_size": 14,
        "hidden_act": "silu", "fullatt_block_indexes": [7, 15, 23, 31],
    });
    let schema = TowerSchema { image_token: 151_655, keys: QWEN_KEYS, defaults };
    describe(config, text, schema, |tower, vision| {
        read_qwen_merger(tower, vision)?;
        vision.norm.kind = NormKind::Rms;
        let token = vision.merge * vision.patch;
        let window = tower.size("window_size", 112, MAX_PIXELS)? / token;
        if window == 0 {
            return Err(tower.unsupported("window_size", format!("a token is {token} pixels wide")));
        }
        Ok(TowerKind::Windowed { window, global: blocks(tower, "fullatt_block_indexes")? })
    })
}

/// The tower of Qwen3-VL, dense or with experts, and of Qwen3.5, which has no DeepStack features.
pub fn qwen3_vl(config: Fields, text: &Description) -> Result<Vision, Unsupported> {
    const DEEPSTACK: &str = "deepstack_visual_indexes";
    let has_deepstack = config.text("model_type", None)?.starts_with("qwen3_vl");
    let schema = TowerSchema {
        image_token: if has_deepstack { 151_655 } else { 248_056 },
        keys: QWEN_KEYS,
        defaults: json!({"intermediate_size": 4304, "depth": 27, DEEPSTACK: [8, 16, 24]}),
    };
    describe(config, text, schema, |tower, vision| {
        read_qwen_merger(tower, vision)?;
        let positions = tower.size("num_position_embeddings", 2304, MAX_POSITIONS)?;
        let side = positions.isqrt();
        if side * side != positions {
            return Err(tower.unsupported("num_position_embeddings", "it must be a square"));
        }
        let deep = if has_deepstack { blocks(tower, DEEPSTACK)? } else { Vec::new() };
        let (depth, layers) = (vision.depth, text.layers.len());
        if !deep.is_sorted_by(|a, b| a < b) || deep.last() >= Some(&depth) || deep.len() > layers {
            let why = format!("it must list at most {layers} of the {depth} blocks, in order");
            return Err(tower.unsupported(DEEPSTACK, why));
        }
        Ok(TowerKind::Interpolated { side, deep })
    })
}

const QWEN_KEYS: [&str; 4] = ["depth", "num_heads", "in_channels", "hidden_act"];

fn read_qwen_merger(tower: Fields, vision: &mut Vision) -> Result<(), Unsupported> {
    if tower.integer("out_hidden_size", 3584)? != vision.output as i64 {
        let why = format!("it must be the language model's hidden size, {}", vision.output);
        return Err(tower.unsupported("out_hidden_size", why));
    }
    // transformers 5.14 ignores these, and 5.19 obeys them.
    for rope in [Some(tower), tower.optional_object("rope_parameters")?].into_iter().flatten() {
        if rope.optional_positive("rope_theta")?.is_some_and(|theta| theta != 10_000.0) {
            return Err(rope.unsupported("rope_theta", "a vision tower's must be 10000"));
        }
    }
    vision.merge = tower.size("spatial_merge_size", 2, MAX_SIDE)?;
    vision.frames = tower.size("temporal_patch_size", 2, MAX_SIDE)?;
    Ok(())
}
