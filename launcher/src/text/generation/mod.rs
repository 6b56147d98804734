//! From a request's sampling parameters and a model's generation config to a job.
//!
//! `docs/contributing.md` has the steps for adding a sampler option.

mod defaults;
mod error;
mod job;
mod offsets;
mod params;
mod prepared;
pub mod ranges;
mod stop;

pub use defaults::GenerationDefaults;
pub use error::GenerationError;
pub use job::build_job;
pub use params::SamplingParams;
pub use prepared::{PreparedJob, TokenizedPrompt};
pub use stop::StopCriteria;
