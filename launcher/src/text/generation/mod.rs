//! From a request's sampling parameters and a model's generation config to a job.

pub mod defaults;
pub mod job;
pub mod stop;
