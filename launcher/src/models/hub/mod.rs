//! Downloads models from the Hugging Face hub, into the cache layout that huggingface_hub uses.

mod blob;
mod cache;
mod cached_file;
mod checksum;
mod client;
mod download;
mod error;
mod fetch;
mod gguf;
mod integrity;
mod llm_files;
mod parallel;
mod pipeline;
mod pipeline_files;
mod progress;
mod retry;
mod revision;
mod settings;
mod top_level;
mod transfer;
mod update;
mod validate;

#[cfg(test)]
mod tests;

pub use error::HubError;
pub use fetch::{FetchScope, fetch};
pub use gguf::{GgufFiles, gguf_part};
pub use integrity::check_file;
pub use llm_files::settings_files;
pub use pipeline::{download_asset, fetch_asset, has_variant, is_pipeline};
pub use pipeline_files::{DiffusionAsset, pipeline_settings_files};
pub use settings::HubOptions;
pub use top_level::{Download, download_top_level};
pub use update::{Update, update};
