//! What all towers read alike.

use crynux_protocol::description::{Description, Norm, NormKind, TowerKind, Vision};
use serde_json::{Map, Value};

use crate::models::families::{activation, attention_scale};
use crate::models::fields::{
    Fields, MAX_HEADS, MAX_HIDDEN, MAX_INTERMEDIATE, MAX_LAYERS, Unsupported,
};

/// The most patches along a token's side, or frames in a patch.
pub const MAX_SIDE: usize = 16;
/// For the side of a tile or a window.
pub const MAX_PIXELS: usize = 1 << 14;
const MAX_PATCH: usize = 256;
/// Only such heads have fused attention on a card. Others need memory for every pair of patches.
const HEAD_MULTIPLE: usize = 8;
const WIDEST_HEAD: usize = 256;

const SECTION: &str = "vision_config";

/// How a family writes its configuration.
pub struct Spelling {
    /// What an absent `image_token_id` means.
    pub image_token: i64,
    /// For the numbers of blocks, of heads and of colour channels.
    pub keys: [&'static str; 3],
    /// For absent keys of the tower, where they differ from the usual.
    pub defaults: Value,
}

/// `finish` reads the family's own keys of the tower, and may change what was read before.
pub fn describe(
    config: Fields,
    text: &Description,
    spelling: Spelling,
    finish: impl FnOnce(Fields, &mut Vision) -> Result<TowerKind, Unsupported>,
) -> Result<Vision, Unsupported> {
    let image_token = u32::try_from(config.integer("image_token_id", spelling.image_token)?);
    let Some(image_token) = image_token.ok().filter(|&token| (token as usize) < text.vocab) else {
        let why = format!("the vocabulary has {} tokens", text.vocab);
        return Err(config.refuse("image_token_id", why));
    };
    // A checkpoint that was stripped of its tower may have lost the section too.
    let unstated = Map::from_iter([("out_hidden_size".into(), text.hidden.into())]);
    let tower = config.optional_object(SECTION)?.unwrap_or(Fields(&unstated));
    let tower = Fields(&tower.with_defaults(spelling.defaults));
    let vision = common(tower, spelling.keys, image_token, text.hidden).and_then(|mut vision| {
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
        return Err(tower.refuse(channels, "pictures are red, green and blue"));
    }
    for key in ["attn_implementation", "_attn_implementation"] {
        if tower.optional_text(key)?.is_some_and(|name| name != "sdpa") {
            return Err(tower.refuse(key, "attention is always sdpa"));
        }
    }
    let hidden = tower.size("hidden_size", 1152, MAX_HIDDEN)?;
    let heads = tower.size(heads, 16, MAX_HEADS)?;
    if !hidden.is_multiple_of(heads * HEAD_MULTIPLE) || hidden / heads > WIDEST_HEAD {
        let why = format!(
            "each of the {heads} heads needs a multiple of {HEAD_MULTIPLE}, up to {WIDEST_HEAD}"
        );
        return Err(tower.refuse("hidden_size", why));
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

/// A list of blocks' numbers.
pub fn blocks(tower: Fields, key: &str) -> Result<Vec<usize>, Unsupported> {
    let list = tower.get(key).and_then(Value::as_array).filter(|list| list.len() <= MAX_LAYERS);
    let number = |block: &Value| Some(block.as_u64()? as usize);
    let blocks = list.and_then(|list| list.iter().map(number).collect());
    blocks.ok_or_else(|| tower.refuse(key, "it must be a list of blocks' numbers"))
}
