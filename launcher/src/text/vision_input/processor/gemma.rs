//! Gemma 3 scales every image to one square. Gemma 4 keeps its shape, and scales it to the most
//! tokens that a budget allows.

use crate::text::prompt::Tokenizer;
use crate::text::vision_input::Size;

/// The tokens before and after an image's.
pub struct Markers {
    pub begin: String,
    pub end: String,
}

impl Markers {
    pub fn of(tokenizer: &Tokenizer) -> Result<Self, String> {
        let named = |name| {
            let token = tokenizer.named_token(name).map(String::from);
            token.ok_or_else(|| format!("tokenizer_config.json lacks {name}"))
        };
        Ok(Self { begin: named("boi_token")?, end: named("eoi_token")? })
    }
}

/// Gemma 4's rows and columns of tokens, each of which is `cell` pixels wide.
pub fn cells_within(max_tokens: usize, cell: usize, image: Size) -> Size {
    let scale = ((max_tokens * cell * cell) as f64 / image.pixels() as f64).sqrt();
    let cells = |side: usize| (scale * side as f64 / cell as f64) as usize;
    // An image that is thinner than a token becomes one line of them.
    let line = |long: usize, short: usize| (long / short).min(max_tokens);
    match (cells(image.height), cells(image.width)) {
        (0, _) => Size { height: 1, width: line(image.width, image.height) },
        (_, 0) => Size { height: line(image.height, image.width), width: 1 },
        (height, width) => Size { height, width },
    }
}
