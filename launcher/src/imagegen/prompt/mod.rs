//! Parses, tokenises and weights prompts as compel does in the stock worker.

mod syntax;
mod tokenizer;
mod weighting;

use std::path::Path;

use crynux_protocol::diffusion::Conditioning;

use super::FileError;
pub use syntax::SyntaxError;
use tokenizer::ClipTokenizer;

pub const MAX_PROMPT_BYTES: usize = 32 << 10;
/// The most chunks in a prompt. Each holds up to 75 tokens.
pub const MAX_CHUNKS: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("cannot use the {field}: {cause}")]
    Invalid { field: &'static str, cause: InvalidPrompt },
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidPrompt {
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
    #[error("it is over the limit of {MAX_PROMPT_BYTES} bytes")]
    TooManyBytes,
    #[error("it is over the limit of {MAX_CHUNKS} chunks of 75 tokens")]
    TooManyChunks,
    #[error("a weight in it is too large")]
    WeightTooLarge,
    #[error("its text cannot be distinguished from the tokenizer's padding")]
    AmbiguousPadding,
    #[error("{0}")]
    Tokenizer(tokenizers::Error),
}

pub struct PromptEncoder {
    /// One tokenizer for each text encoder.
    tokenizers: Vec<ClipTokenizer>,
}

impl PromptEncoder {
    /// `folder` is the pipeline's.
    pub fn load(folder: &Path, is_xl: bool) -> Result<Self, PromptError> {
        let names = ["tokenizer"].into_iter().chain(is_xl.then_some("tokenizer_2"));
        let tokenizers = names.map(|name| ClipTokenizer::load(&folder.join(name)));
        Ok(Self { tokenizers: tokenizers.collect::<Result<_, _>>()? })
    }

    /// Encodes both prompts, padded to the longer one's length even if the negative prompt is then
    /// not used.
    pub fn encode_prompt(
        &self,
        prompt: &str,
        negative: &str,
        guided: bool,
    ) -> Result<(Conditioning, Option<Conditioning>), PromptError> {
        let encode =
            |field, text| self.encode(text).map_err(|cause| PromptError::Invalid { field, cause });
        let mut both = [encode("prompt", prompt)?, encode("negative_prompt", negative)?];
        let longest = both.iter().flat_map(|each| &each.encoders).map(Vec::len).fold(1, usize::max);
        for conditioning in &mut both {
            for (chunks, clip) in conditioning.encoders.iter_mut().zip(&self.tokenizers) {
                chunks.resize(longest, weighting::empty_chunk(clip));
            }
        }
        let [prompt, negative] = both;
        Ok((prompt, guided.then_some(negative)))
    }

    fn encode(&self, text: &str) -> Result<Conditioning, InvalidPrompt> {
        if text.len() > MAX_PROMPT_BYTES {
            return Err(InvalidPrompt::TooManyBytes);
        }
        let mut encoders = vec![Vec::new(); self.tokenizers.len()];
        for part in syntax::parse(text)? {
            for (chunks, clip) in encoders.iter_mut().zip(&self.tokenizers) {
                chunks.extend(weighting::chunks(clip, &part)?);
                if chunks.len() > MAX_CHUNKS {
                    return Err(InvalidPrompt::TooManyChunks);
                }
            }
        }
        // The pooled embedding is of the text as typed, including its syntax.
        let pooled =
            self.tokenizers.get(1).map(|clip| Ok(clip.pad_with_bos_eos(&clip.encode(text)?)));
        Ok(Conditioning { encoders, pooled: pooled.transpose().map_err(InvalidPrompt::Tokenizer)? })
    }
}
