//! Computes the masks of tasks that have a grammar, on other threads than the engine's.

use std::cell::OnceCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, Sender};

use crynux_protocol::job::{Job, Token};
use crynux_protocol::mask::TokenMask;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::EngineError;
use super::driver::Input;

/// A task takes one thread at most, so even on one core a slow grammar leaves some to the others.
const MIN_THREADS: usize = 4;
const MAX_THREADS: usize = 16;
const STACK_BYTES: usize = 16 << 20;

/// One row's place in a grammar. Its results may depend only on the tokens that it was given, and
/// its errors quote none of them.
pub trait TokenMatcher: Send {
    /// A copy that shares nothing that changes.
    fn fork(&self) -> Box<dyn TokenMatcher>;
    /// Takes a token that was allowed.
    fn advance(&mut self, token: Token) -> Result<(), String>;
    /// The tokens that may come next, as the words of a [`TokenMask`].
    fn allowed(&mut self) -> Result<Vec<u32>, String>;
}

/// A task's matchers, and its bans. Those are applied here and not on the ranks, since only here
/// can it be seen that they leave no token.
pub struct RowMatchers {
    start: Box<dyn TokenMatcher>,
    row_count: usize,
    /// Forked for the first mask. A row that has ended has none.
    rows: Vec<Option<Box<dyn TokenMatcher>>>,
    banned: Vec<Token>,
    eos_tokens: Vec<Token>,
    /// How many more tokens must come before an EOS token, if the grammar has any to give.
    min_tokens: usize,
}

impl RowMatchers {
    /// Makes `job` a masked one, and takes its rules. Those that force a token or ban a repetition
    /// are dropped, since they would break the grammar.
    pub fn new(start: Box<dyn TokenMatcher>, job: &mut Job) -> Self {
        let banned = job.sampling.banned_tokens().collect();
        let rules = std::mem::take(&mut job.sampling.rules);
        job.sampling.is_masked = true;
        Self {
            start,
            row_count: job.rows,
            rows: Vec::new(),
            banned,
            eos_tokens: job.eos_tokens.clone(),
            min_tokens: rules.min_length.saturating_sub(job.prompt.len()),
        }
    }

    /// Each row's next mask. `tokens` are those of the step before, and none for the first.
    fn next_masks(&mut self, tokens: &[Token]) -> Result<Vec<TokenMask>, EngineError> {
        self.rows.resize_with(self.row_count, || Some(self.start.fork()));
        self.min_tokens = self.min_tokens.saturating_sub(tokens.len().min(1));
        for (row, token) in self.rows.iter_mut().zip(tokens) {
            row.take_if(|_| self.eos_tokens.contains(token));
            row.iter_mut().try_for_each(|row| row.advance(*token)).map_err(EngineError::Grammar)?;
        }
        let masks = self.rows.iter_mut().map(|row| {
            // The ranks pad a row that has ended, whatever it samples.
            let Some(row) = row else { return Ok(TokenMask::Only(vec![0])) };
            let allowed = row.allowed().map_err(EngineError::Grammar)?;
            let allowed = without(allowed, &self.banned).ok_or(EngineError::AllTokensBanned)?;
            let going_on =
                (self.min_tokens > 0).then(|| without(allowed.clone(), &self.eos_tokens));
            Ok(TokenMask::from_words(&going_on.flatten().unwrap_or(allowed)))
        });
        masks.collect()
    }
}

/// `None` if no token is left.
fn without(mut words: Vec<u32>, tokens: &[Token]) -> Option<Vec<u32>> {
    for token in tokens {
        if let Some(word) = words.get_mut(*token as usize / 32) {
            *word &= !(1 << (token % 32));
        }
    }
    words.iter().any(|&word| word != 0).then_some(words)
}

pub type ComputedMasks = Result<(RowMatchers, Vec<TokenMask>), EngineError>;

/// The work for a task's next masks. They go straight to its state, whichever group has it by then.
pub struct MaskJob {
    matchers: RowMatchers,
    tokens: Vec<Token>,
    reply: Sender<ComputedMasks>,
}

impl MaskJob {
    pub fn new(matchers: RowMatchers, tokens: Vec<Token>) -> (Self, Receiver<ComputedMasks>) {
        let (reply, computed) = mpsc::channel();
        (Self { matchers, tokens, reply }, computed)
    }

    pub fn run(mut self) {
        let masks = self.matchers.next_masks(&self.tokens);
        let _ = self.reply.send(masks.map(|masks| (self.matchers, masks)));
    }
}

/// The threads start with the first grammar.
#[derive(Default)]
pub struct MaskWorkers(OnceCell<Option<ThreadPool>>);

impl MaskWorkers {
    /// Wakes the engine once the job has run. One that panics or finds no thread is dropped, which
    /// fails its task.
    pub fn spawn(&self, job: MaskJob, engine: &Sender<Input>) {
        let start = || {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            let pool = ThreadPoolBuilder::new().num_threads(cores.clamp(MIN_THREADS, MAX_THREADS));
            pool.thread_name(|_| "masks".into()).stack_size(STACK_BYTES).build().ok()
        };
        let engine = engine.clone();
        let wake = move || drop(engine.send(Input::MasksComputed));
        let Some(pool) = self.0.get_or_init(start) else {
            drop(job);
            return wake();
        };
        pool.spawn_fifo(move || {
            let _ = panic::catch_unwind(AssertUnwindSafe(|| job.run()));
            wake();
        });
    }
}
