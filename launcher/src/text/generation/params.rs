//! The sampling parameters that a request may set, under transformers' names or OpenAI's.

use crynux_protocol::job::Token;

/// A parameter that is `None` is left to the model's generation config, and then to transformers'
/// default. The integers are wide so that a front end can pass on whatever it has read:
/// [`build_job`](super::build_job) checks the ranges.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingParams {
    /// The model's value is never used.
    pub max_new_tokens: Option<i128>,
    /// The model's value is never used.
    pub num_return_sequences: Option<i128>,
    pub num_beams: Option<i128>,
    pub do_sample: Option<bool>,
    pub seed: u64,
    pub temperature: Option<f64>,
    pub top_k: Option<i128>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub typical_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    /// From -2 to 2, subtracted from the logit of each token that has been generated.
    pub presence_penalty: Option<f64>,
    /// The same, for each time that it has.
    pub frequency_penalty: Option<f64>,
    /// From -100, which bans a token, to 100. Of a token's several entries, the last counts.
    pub logit_bias: Vec<(Token, f32)>,
    /// EOS tokens are banned until this many tokens have been generated.
    pub min_tokens: Option<usize>,
}
