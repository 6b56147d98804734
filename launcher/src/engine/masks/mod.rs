//! Computes the masks of tasks that have a grammar, on other threads than the engine's.

mod matchers;
mod next;

use std::cell::OnceCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, Sender};

use crynux_protocol::job::Token;
use rayon::{ThreadPool, ThreadPoolBuilder};

pub use self::matchers::{RowMatchers, TokenMatcher};
pub use self::next::NextMasks;
use super::driver::Input;

/// A task takes one thread at most, so even on one core a slow grammar leaves some to the others.
const MIN_THREADS: usize = 4;
const MAX_THREADS: usize = 16;
const STACK_BYTES: usize = 16 << 20;

/// The work for a task's next masks. They go straight to its state, whichever group has it by then.
pub struct MaskJob {
    masks: NextMasks,
    drafts: Vec<Token>,
    reply: Sender<NextMasks>,
}

impl MaskJob {
    pub fn new(masks: NextMasks, drafts: &[Token]) -> (Self, Receiver<NextMasks>) {
        let (reply, computed) = mpsc::channel();
        (Self { masks, drafts: drafts.into(), reply }, computed)
    }

    pub fn run(mut self) {
        self.masks.compute(self.drafts);
        let _ = self.reply.send(self.masks);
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
