//! The `vision_config` keys that all vision towers share.

use crynux_protocol::description::{Description, Norm, NormKind, TowerKind, Vision};
use serde_json::{Map, Value};

use crate::models::families::{activation, attention_scale};
use crate::models::fields::{
    Fields, MAX_HEADS, MAX_HIDDEN, MAX_INTERMEDIATE, MAX_LAYERS, Unsupported,
};

/// The largest spatial merge size or temporal patch size.
pub const MAX_SIDE: usize = 16;
/// The largest side of a tile or a window, in pixels.
pub const MAX_PIXELS: usize = 1 << 14;
const MAX_PATCH: usize = 256;
/// Fused attention on a GPU needs such head sizes. Others need memory for every pair of patches.
const HEAD_MULTIPLE: usize = 8;
const MAX_HEAD_DIM: usize = 256;

pub const SECTION: &str = "vision_config";

/// The usual [`TowerSchema::keys`].
pub const KEYS: [&str; 4] =
    ["num_hidden_layers", "num_attention_heads", "num_channels", "hidden_act"];

/// A family's key names and defaults.
pub struct TowerSchema {
    /// The default of `image_token_id`, which older families call `image_token_index`.
    pub image_token: i64,
    /// The keys for the numbers of blocks, heads and colour channels, and for the activation.
    pub keys: [&'static str; 4],
    /// The tower's defaults, where they differ from the common ones.
    pub defaults: Value,
}

/// `finish` reads the family's own keys of the tower, and may change what was read before.
pub fn describe(
    config: Fields,
    text: &Description,
    schema: TowerSchema,
    finish: impl FnOnce(Fields, &mut Vision) -> Result<TowerKind, Unsupported>,
) -> Result<Vision, Unsupported> {
    let Some(image_token) = image_token(config, text, schema.image_token)? else {
        let why = format!("the vocabulary has {} tokens", text.vocab);
        return Err(config.unsupported("image_token_id", why));
    };
    // A checkpoint that was stripped of its tower may have lost the section too.
    let fallback = Map::from_iter([("out_hidden_size".into(), text.hidden.into())]);
    let tower = config.optional_object(SECTION)?.unwrap_or(Fields(&fallback));
    let tower = Fields(&tower.with_defaults(schema.defaults));
    let vision = common(tower, schema.keys, image_token, text.hidden).and_then(|mut vision| {
        vision.design = finish(tower, &mut vision)?;
        Ok(vision)
    });
    vision.map_err(|unsupported| unsupported.within(SECTION))
}

/// `None` if it is no token of the vocabulary.
pub fn image_token(
    config: Fields,
    text: &Description,
    default: i64,
) -> Result<Option<u32>, Unsupported> {
    let token = config.integer("image_token_id", config.integer("image_token_index", default)?)?;
    Ok(u32::try_from(token).ok().filter(|&token| (token as usize) < text.vocab))
}

/// The base of a tower's RoPE, which turns with the row and the column.
pub fn axial_theta(tower: Fields, default: f64) -> Result<f64, Unsupported> {
    tower.forbid(&["rope_scaling"], "a vision tower's RoPE is never scaled")?;
    let theta = tower.positive("rope_theta", Some(default))?;
    let Some(rope) = tower.optional_object("rope_parameters")? else { return Ok(theta) };
    match rope.text("rope_type", Some("axial"))? {
        "axial" | "default" => rope.positive("rope_theta", Some(theta)),
        _ => Err(rope.unsupported("rope_type", "a vision tower's RoPE is never scaled")),
    }
}

fn common(
    tower: Fields,
    [depth, heads, channels, activation_key]: [&str; 4],
    image_token: u32,
    output: usize,
) -> Result<Vision, Unsupported> {
    if tower.integer(channels, 3)? != 3 {
        return Err(tower.unsupported(channels, "images must be RGB"));
    }
    tower.require_attention("sdpa")?;
    let hidden = tower.size("hidden_size", 1152, MAX_HIDDEN)?;
    let heads = tower.size(heads, 16, MAX_HEADS)?;
    if !hidden.is_multiple_of(heads * HEAD_MULTIPLE) || hidden / heads > MAX_HEAD_DIM {
        let why = format!(
            "each of the {heads} heads needs a multiple of {HEAD_MULTIPLE}, up to {MAX_HEAD_DIM}"
        );
        return Err(tower.unsupported("hidden_size", why));
    }
    Ok(Vision {
        image_token,
        patch: tower.size("patch_size", 16, MAX_PATCH)?,
        merge: 1,
        frames: 1,
        depth: tower.size(depth, 0, MAX_LAYERS)?,
        hidden,
        intermediate: tower.size("intermediate_size", 0, MAX_INTERMEDIATE)?,
        heads,
        attention_scale: attention_scale(hidden / heads),
        norm: Norm { kind: NormKind::Layer, epsilon: 1e-6 },
        activation: activation(tower, activation_key, "gelu_pytorch_tanh")?,
        output,
        design: TowerKind::Tiled { side: 1 },
    })
}

/// Reads a list of block indices.
pub fn blocks(tower: Fields, key: &str) -> Result<Vec<usize>, Unsupported> {
    let list = tower.get(key).and_then(Value::as_array).filter(|list| list.len() <= MAX_LAYERS);
    let number = |block: &Value| Some(block.as_u64()? as usize);
    let blocks = list.and_then(|list| list.iter().map(number).collect());
    blocks.ok_or_else(|| tower.unsupported(key, "it must be a list of block indices"))
}
