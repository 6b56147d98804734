//! What every API that generates text shares, so that each is only a translation.
//!
//! An [`Endpoint`] reads its request as `params` and an [`Input`]. `request` makes the jobs, `tasks`
//! runs them and turns their tokens into one stream of events, `reply` gathers those into blocks,
//! and `response` has the endpoint write them, whole or streamed.

mod choice;
mod endpoint;
mod logprobs;
mod params;
mod reply;
mod request;
mod response;
mod sampling;
mod tasks;

pub use endpoint::{Endpoint, EventStream, Metadata, Update};
pub use logprobs::{Logprob, MAX_TOP_LOGPROBS, TokenLogprobs};
pub use params::GenerationParams;
pub use reply::{BlockEvent, BlockKind, Reply};
pub use request::{Input, ParamNames, Prompt, encode_conversation, encode_text};
pub use response::generate;
pub use tasks::Usage;
