//! Measures a model's perplexity on a text, and its KL divergence from another run's logits.
//!
//! The engine is forced to generate the text, so the logits are those of real decode steps.

use std::error::Error;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use crynux_launch::devices::{DeviceOptions, Machine};
use crynux_launch::engine::{Engine, EngineOptions};
use crynux_launch::models::hub::HubOptions;
use crynux_launch::planner::PlanOptions;
use crynux_launch::text::llm::Llm;
use crynux_protocol::job::{Job, Token};
use crynux_protocol::plan::Numerics;
use crynux_tests::{SMOLLM2, rank_program};

/// The sequences that run at once. Their logits stay in memory until they end.
const BATCH: usize = 16;

/// Cuts the start of a text into sequences, and scores the tokens after each one's prompt.
#[derive(Parser)]
struct Options {
    /// Plain text in UTF-8
    text: PathBuf,

    /// A hub id, a folder or a GGUF file
    #[arg(long, value_name = "M", default_value = SMOLLM2)]
    model: String,

    /// The standard errors are those of the mean over these
    #[arg(long, value_name = "N", default_value_t = 16)]
    sequences: usize,

    /// The tokens of a sequence
    #[arg(long, value_name = "N", default_value_t = 256)]
    tokens: usize,

    /// How many of those are its prompt
    #[arg(long, value_name = "N", default_value_t = 16)]
    prompt_tokens: usize,

    /// Write the logits, for a later run's --against
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,

    /// Compare with the logits of a run that had the same text and sizes
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,

    #[command(flatten)]
    plan: PlanOptions,

    #[command(flatten)]
    devices: DeviceOptions,
}

/// Means over a sequence's tokens.
#[derive(Default)]
struct Score {
    loss: f64,
    base_loss: f64,
    divergence: f64,
}

fn main() -> Result<(), Box<dyn Error>> {
    let Options { text, model, sequences, tokens, prompt_tokens, save, against, plan, devices } =
        Options::parse();
    if sequences < 2 || !(1..tokens).contains(&prompt_tokens) {
        return Err(
            "it takes two sequences or more, each with a prompt and a token to score".into()
        );
    }
    let plan = PlanOptions { numerics: Some(Numerics::Invariant), ..plan };
    let machine = Machine::discover(&devices)?;
    let llm = Llm::open(&model, None, &machine, &plan, &HubOptions::default())?;
    let (vocab, scored) = (llm.model.description().vocab, sequences * (tokens - prompt_tokens));
    let mut all = Vec::new();
    for line in fs::read_to_string(text)?.split_inclusive('\n') {
        if all.len() < sequences * tokens {
            all.extend(llm.tokenizer()?.encode(line)?.plain);
        }
    }
    let all = all.get(..sequences * tokens).ok_or("the text is too short")?;
    let mut against = against.map(File::open).transpose()?;
    if let Some(file) = &against
        && file.metadata()?.len() != (scored * vocab * size_of::<f32>()) as u64
    {
        return Err("--against has the logits of another number of tokens".into());
    }
    let mut save = save.map(File::create).transpose()?;

    let (step_timeout, rank_program) = (Duration::from_secs(600), rank_program().into());
    let engine = Engine::start(
        machine,
        &EngineOptions {
            step_timeout,
            max_restarts: 0,
            exchange: Default::default(),
            rank_program,
        },
    );
    let mut scores = Vec::new();
    for batch in all.chunks(BATCH * tokens) {
        let submit = |own| engine.submit(&llm.model, forced_job(own, prompt_tokens));
        let tasks = batch.chunks(tokens).map(submit).collect::<Result<Vec<_>, _>>()?;
        for (task, own) in tasks.into_iter().zip(batch.chunks(tokens)) {
            let (completion, targets) = (task.wait()?, &own[prompt_tokens..]);
            assert_eq!(completion.rows[0], targets, "the text was not generated");
            let mut base = completion.logits.clone();
            save.iter_mut().try_for_each(|file| file.write_all(&completion.logits))?;
            against.iter_mut().try_for_each(|file| file.read_exact(&mut base))?;
            scores.push(Score::new(&completion.logits, &base, targets));
        }
    }

    let (loss, error) = mean_and_error(&scores, |it| it.loss);
    println!("{scored} tokens: perplexity {:.4} ± {:.4}", loss.exp(), loss.exp() * error);
    if against.is_some() {
        let (change, error) = mean_and_error(&scores, |it| it.loss - it.base_loss);
        println!("change {:+.3}% ± {:.3}%", 100.0 * change.exp_m1(), 100.0 * change.exp() * error);
        let (divergence, error) = mean_and_error(&scores, |it| it.divergence);
        println!("KL divergence {divergence:.6} ± {error:.6} nats");
    }
    Ok(())
}

fn forced_job(tokens: &[Token], prompt_tokens: usize) -> Job {
    let mut job = Job::greedy(tokens[..prompt_tokens].to_vec(), tokens.len() - prompt_tokens);
    let forced = (prompt_tokens..tokens.len()).map(|length| (length, vec![tokens[length]]));
    (job.sampling.rules.forced, job.keep_logits) = (forced.collect(), true);
    job
}

impl Score {
    fn new(logits: &[u8], base: &[u8], targets: &[Token]) -> Self {
        let (size, count) = (logits.len() / targets.len(), targets.len() as f64);
        let mut score = Self::default();
        for ((own, base), &target) in logits.chunks(size).zip(base.chunks(size)).zip(targets) {
            let (own, base) = (log_softmax(own), log_softmax(base));
            let terms = base.iter().zip(&own).map(|(base, own)| base.exp() * (base - own));
            score.divergence += terms.sum::<f64>() / count;
            score.loss -= own[target as usize] / count;
            score.base_loss -= base[target as usize] / count;
        }
        score
    }
}

fn log_softmax(logits: &[u8]) -> Vec<f64> {
    let logits = logits.as_chunks().0.iter().map(|&bytes| f64::from(f32::from_le_bytes(bytes)));
    let largest = logits.clone().fold(f64::MIN, f64::max);
    let total = largest + logits.clone().map(|logit| (logit - largest).exp()).sum::<f64>().ln();
    logits.map(|logit| logit - total).collect()
}

/// Neighbouring tokens are not independent, so the samples are whole sequences.
fn mean_and_error(scores: &[Score], value: impl Fn(&Score) -> f64) -> (f64, f64) {
    let count = scores.len() as f64;
    let mean = scores.iter().map(&value).sum::<f64>() / count;
    let squares: f64 = scores.iter().map(|score| (value(score) - mean).powi(2)).sum();
    (mean, (squares / (count - 1.0) / count).sqrt())
}
