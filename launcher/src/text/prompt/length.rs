//! Refuses a text that cannot fit, before time is spent on tokenising it.

/// Far above any real text's average.
const MAX_BYTES_PER_TOKEN: usize = 32;

#[derive(Debug, thiserror::Error)]
#[error("the prompt has {bytes} bytes, far past the limit of {max_tokens} tokens")]
pub struct TextTooLong {
    bytes: usize,
    max_tokens: usize,
}

pub fn check_text_length(bytes: usize, max_tokens: usize) -> Result<(), TextTooLong> {
    match bytes / MAX_BYTES_PER_TOKEN > max_tokens {
        true => Err(TextTooLong { bytes, max_tokens }),
        false => Ok(()),
    }
}
