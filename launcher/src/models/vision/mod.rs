//! Each vision tower's way from `config.json` to a description.

use crynux_protocol::description::{Description, Vision};

use super::fields::{Fields, MAX_VOCAB, Unsupported};

pub fn idefics3(config: Fields, _: &Description) -> Result<Vision, Unsupported> {
    let image_token = config.size("image_token_id", 128_257, MAX_VOCAB)? as u32;
    Ok(Vision { image_token, patch: 16, merge: 2 })
}

pub fn qwen2_5_vl(config: Fields, text: &Description) -> Result<Vision, Unsupported> {
    idefics3(config, text)
}

pub fn qwen3_vl(config: Fields, text: &Description) -> Result<Vision, Unsupported> {
    idefics3(config, text)
}
