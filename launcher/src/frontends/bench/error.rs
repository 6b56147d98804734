//! Why a benchmark could not run.

use crate::engine::EngineError;
use crate::util::units::Bytes;

#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    #[error(
        "--prompt-tokens {prompt} and --new-tokens {new} need a context of {}, and it is \
         {context}; lower them or raise --context",
        prompt + new - 1
    )]
    ExceedsContext { prompt: usize, new: usize, context: usize },
    #[error(
        "--tasks {tasks} need a KV cache of {tokens} tokens to run at once, and there is room for \
         {capacity}; use fewer or shorter tasks"
    )]
    ExceedsKvCache { tasks: u32, tokens: usize, capacity: usize },
    #[error("--tasks {tasks} is over the {most} that this plan runs at once")]
    TooManyTasks { tasks: u32, most: usize },
    #[error("a task ended before the last had begun to decode; raise --new-tokens")]
    NoOverlap,
    #[error("with speculation, token {token} of task {task} differs from that of plain decoding")]
    SpeculationDiffers { task: usize, token: usize },
    #[error("a rank has the memory to check messages of {room}, and --sizes asks for {size}")]
    ExceedsMemory { size: Bytes, room: Bytes },
    #[error("{0}")]
    NoPlan(String),
    #[error(transparent)]
    Engine(#[from] EngineError),
}
