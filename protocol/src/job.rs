//! A task as the ranks see it: tokens and numbers, with no text.

use serde::{Deserialize, Serialize};

use crate::images::{Picture, VisionInput};

pub type Token = u32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub prompt: Vec<Token>,
    /// The images that the prompt's image tokens stand for.
    pub images: Option<VisionInput>,
    /// Whether [`crate::description::RopeScaling::Long`] takes its long factors.
    pub uses_long_rope: bool,
    /// How many sequences continue the prompt. In a beam search, these are the beams.
    pub rows: usize,
    pub max_new_tokens: usize,
    pub seed: u64,
    pub sampling: Sampling,
    /// A row ends at any of these.
    pub eos_tokens: Vec<Token>,
    /// What a row that has ended is filled with until the others end.
    pub pad_token: Token,
    /// Whether to hash every step's logits.
    pub digest: bool,
    /// Whether to send every step's logits back.
    pub keep_logits: bool,
    /// The same for a drafter's logits.
    pub keep_draft_logits: bool,
    /// Asks for each token's logprob, and for this many top logprobs.
    pub logprobs: Option<usize>,
}

/// How logits become a token. The fields apply in order, and the default is plain greedy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub repetition_penalty: Option<f64>,
    pub offsets: LogitOffsets,
    pub rules: TokenRules,
    /// Whether a grammar decides which tokens are allowed. Every pass then holds its logits for a
    /// [`crate::step::Work::Sample`].
    pub is_masked: bool,
    /// `None` is greedy decoding.
    pub draw: Option<SamplingFilters>,
    /// With beams the fields above apply to log-probabilities, and the rows compete.
    pub beams: Option<Beams>,
    /// Under `reference`, copies the logits to the CPU and does all of the above there. A card
    /// rounds differently, and has another random number generator.
    pub on_host: bool,
}

/// What OpenAI's options add to a token's logit. The default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogitOffsets {
    /// Subtracted if the row has generated the token. Its prompt does not count.
    pub presence_penalty: f32,
    /// Subtracted for each time that it has.
    pub frequency_penalty: f32,
    /// No token is listed twice. Minus infinity bans one.
    pub bias: Vec<(Token, f32)>,
}

impl LogitOffsets {
    pub fn counts_tokens(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

impl Sampling {
    /// The tokens that are banned at every position, perhaps with repeats.
    pub fn banned_tokens(&self) -> impl Iterator<Item = Token> {
        let banned = self.offsets.bias.iter().filter(|(_, bias)| *bias == f32::NEG_INFINITY);
        banned.map(|&(token, _)| token).chain(self.rules.suppressed.iter().copied())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Beams {
    /// How many of the best hypotheses are returned.
    pub answers: usize,
    /// A hypothesis scores its log-probability, divided by its length to this power.
    pub length_penalty: f64,
    pub early_stopping: EarlyStopping,
}

/// When a beam search ends, once it has as many finished hypotheses as beams.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum EarlyStopping {
    /// At once, as with transformers' `early_stopping=True`.
    WhenFull,
    /// When the best beam, at its present length, is no better than the worst hypothesis.
    Heuristic,
    /// When it could not be better at any length up to `longest`. That is the length that was asked
    /// for, even if the job is shortened to fit.
    Never { longest: usize },
}

/// Bans and forced tokens. Only a model's generation config can ask for them, `min_length` aside.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenRules {
    /// No run of this many tokens may occur twice, prompt included.
    pub no_repeat_ngram: Option<usize>,
    /// The last token of each is banned when the sequence ends with the others.
    pub bad_words: Vec<Vec<Token>>,
    /// EOS tokens are banned while the sequence, prompt included, is shorter than this.
    pub min_length: usize,
    /// When the sequence, prompt included, has the given length, only these tokens may follow.
    pub forced: Vec<(usize, Vec<Token>)>,
    pub suppressed: Vec<Token>,
    /// Tokens that are banned when the sequence, prompt included, has the given length.
    pub suppressed_at: Option<(usize, Vec<Token>)>,
}

/// The filters that apply before random sampling. One that is `None` is skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SamplingFilters {
    pub temperature: Option<f64>,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub typical_p: Option<f64>,
}

impl Job {
    /// One greedy sequence that runs to `max_new_tokens`.
    pub fn greedy(prompt: Vec<Token>, max_new_tokens: usize) -> Self {
        Self {
            prompt,
            images: None,
            uses_long_rope: false,
            rows: 1,
            max_new_tokens,
            seed: 0,
            sampling: Sampling::default(),
            eos_tokens: Vec::new(),
            pad_token: 0,
            digest: false,
            keep_logits: false,
            keep_draft_logits: false,
            logprobs: None,
        }
    }

    /// The pixel count of all the job's pictures, whether or not it holds their bytes.
    pub fn pixels(&self) -> usize {
        let pictures = self.images.iter().flat_map(|images| &images.pictures);
        pictures.map(|picture| picture.height * picture.width).sum()
    }

    /// A copy whose pictures have only their sizes.
    pub fn without_pixels(&self) -> Self {
        let images = self.images.as_ref().map(|VisionInput { pictures, levels, positions }| {
            let blank =
                |&Picture { height, width, .. }: &Picture| Picture::size_only(height, width);
            let pictures = pictures.iter().map(blank).collect();
            VisionInput { pictures, levels: levels.clone(), positions: positions.clone() }
        });
        Self {
            images,
            prompt: self.prompt.clone(),
            sampling: self.sampling.clone(),
            eos_tokens: self.eos_tokens.clone(),
            ..*self
        }
    }

    /// The M-RoPE time, row and column of the token at `index` of a row. Generated text continues
    /// from the largest position of the prompt.
    pub fn positions_at(&self, index: usize) -> [u32; 3] {
        match self.images.as_ref().and_then(|images| images.positions.as_ref()) {
            None => [index as u32; 3],
            Some(positions) => match positions.prompt.get(index) {
                Some(&position) => position,
                None => [positions.next + (index - positions.prompt.len()) as u32; 3],
            },
        }
    }

    /// Whether a row that has ended runs on with the pad token.
    pub fn feeds_padding(&self) -> bool {
        self.rows > 1 && !self.eos_tokens.is_empty() && self.sampling.beams.is_none()
    }

    /// How many tokens the filters must leave to a row. A beam needs one that does not end it.
    pub fn min_tokens_to_keep(&self) -> usize {
        self.sampling.beams.map_or(1, |_| self.eos_tokens.len().max(1) + 1)
    }

    /// The most positions that one row caches. The last token is never fed back.
    pub fn cached_positions(&self) -> usize {
        self.prompt.len() + self.max_new_tokens - 1
    }
}
