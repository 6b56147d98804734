//! Prompts as compel reads them when the stock worker calls it.

mod syntax;
mod tokenizer;
mod weighting;

use std::path::Path;

use crynux_protocol::diffusion::Conditioning;

use super::FileError;
pub use syntax::SyntaxError;
use tokenizer::Clip;

pub const MAX_PROMPT_BYTES: usize = 32 << 10;
/// Each holds up to 75 tokens.
pub const MAX_CHUNKS: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("cannot use the {field}: {flaw}")]
    Refused { field: &'static str, flaw: Flaw },
}

#[derive(Debug, thiserror::Error)]
pub enum Flaw {
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
    #[error("it is over the limit of {MAX_PROMPT_BYTES} bytes")]
    Bytes,
    #[error("it is over the limit of {MAX_CHUNKS} chunks of 75 tokens")]
    Chunks,
    #[error("a weight in it is too large")]
    Weight,
    #[error("its text cannot be told from the tokenizer's padding")]
    Markers,
    #[error("{0}")]
    Tokenizer(tokenizers::Error),
}

pub struct Prompter {
    /// One for each text encoder.
    tokenizers: Vec<Clip>,
}

impl Prompter {
    /// `folder` is the pipeline's.
    pub fn load(folder: &Path, is_xl: bool) -> Result<Self, PromptError> {
        let names = ["tokenizer"].into_iter().chain(is_xl.then_some("tokenizer_2"));
        let tokenizers = names.map(|name| Clip::load(&folder.join(name)));
        Ok(Self { tokenizers: tokenizers.collect::<Result<_, _>>()? })
    }

    /// Both get the length of the longer, even where the negative prompt is then not used.
    pub fn condition(
        &self,
        prompt: &str,
        negative: &str,
        guided: bool,
    ) -> Result<(Conditioning, Option<Conditioning>), PromptError> {
        let read =
            |field, text| self.read(text).map_err(|flaw| PromptError::Refused { field, flaw });
        let mut both = [read("prompt", prompt)?, read("negative_prompt", negative)?];
        let longest = both.iter().flat_map(|each| &each.encoders).map(Vec::len).fold(1, usize::max);
        for conditioning in &mut both {
            for (chunks, clip) in conditioning.encoders.iter_mut().zip(&self.tokenizers) {
                chunks.resize(longest, weighting::empty_chunk(clip));
            }
        }
        let [prompt, negative] = both;
        Ok((prompt, guided.then_some(negative)))
    }

    fn read(&self, text: &str) -> Result<Conditioning, Flaw> {
        if text.len() > MAX_PROMPT_BYTES {
            return Err(Flaw::Bytes);
        }
        let mut encoders = vec![Vec::new(); self.tokenizers.len()];
        for part in syntax::parse(text)? {
            for (chunks, clip) in encoders.iter_mut().zip(&self.tokenizers) {
                chunks.extend(weighting::chunks(clip, &part)?);
                if chunks.len() > MAX_CHUNKS {
                    return Err(Flaw::Chunks);
                }
            }
        }
        // What is pooled is the text as typed, syntax and all.
        let pooled = self.tokenizers.get(1).map(|clip| Ok(clip.frame(&clip.encode(text)?)));
        Ok(Conditioning { encoders, pooled: pooled.transpose().map_err(Flaw::Tokenizer)? })
    }
}
