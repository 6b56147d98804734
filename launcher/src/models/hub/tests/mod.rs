//! Tests of downloading and caching, against a mock hub on loopback.

mod errors;
mod fetch;
mod fixture;
mod gguf;
mod integrity;
mod mock_hub;
mod pipeline;
mod revisions;
mod update;
