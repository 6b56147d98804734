//! Mistral 3's tower, which is Pixtral's.

use crynux_protocol::description::{Description, Norm, NormKind, PixtralTower, TowerKind, Vision};
use serde_json::json;

use super::tower::{KEYS, MAX_PIXELS, MAX_SIDE, SECTION, TowerSchema, axial_theta, describe};
use crate::models::families::activation;
use crate::models::fields::{Fields, Unsupported};

pub fn mistral3(config: Fields, text: &Description) -> Result<Vision, Unsupported> {
    const FEATURE_LAYER: &str = "vision_feature_layer";
    if config.get(FEATURE_LAYER).is_some_and(|layer| *layer != -1) {
        return Err(config.unsupported(FEATURE_LAYER, "it must be -1, the last block"));
    }
    let (patch, image_size) = if config.get(SECTION).is_some() { (16, 1024) } else { (14, 1540) };
    let defaults = json!({
        "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
        "patch_size": patch, "hidden_act": "gelu",
    });
    let merge = config.size("spatial_merge_size", 2, MAX_SIDE)?;
    let projector_activation = activation(config, "projector_hidden_act", "gelu")?;
    let has_projector_bias = config.flag("multimodal_projector_bias", false)?;
    let schema = TowerSchema { image_token: 10, keys: KEYS, defaults };
    describe(config, text, schema, |tower, vision| {
        if tower.text("model_type", Some("pixtral"))? != "pixtral" {
            return Err(tower.unsupported("model_type", "the tower must be a pixtral"));
        }
        (vision.merge, vision.norm) = (merge, Norm { kind: NormKind::Rms, epsilon: 1e-5 });
        Ok(TowerKind::Pixtral(PixtralTower {
            image_size: tower.size("image_size", image_size, MAX_PIXELS)?,
            theta: axial_theta(tower, 10_000.0)?,
            projector_epsilon: text.norm.epsilon,
            projector_activation,
            has_projector_bias,
        }))
    })
}
