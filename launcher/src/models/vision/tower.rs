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

const SECTION: &str = "vision_config";

/// A family's key names and defaults.
pub struct TowerSchema {
    /// The default of `image_token_id`.
    pub image_token: i64,
    /// The keys for the numbers of blocks, heads and colour channels.
    pub keys: [&'static str; 3],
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
    let image_token = u32::try_from(config.integer("image_token_id", schema.image_token)?);
    let Some(image_token) = image_token.ok().filter(|&token| (token as usize) < text.vocab) else {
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

fn common(
    tower: Fields,
    [depth, heads, channels]: [&str; 3],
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
        activation: activation(tower, "hidden_act", "gelu_pytorch_tanh")?,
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
