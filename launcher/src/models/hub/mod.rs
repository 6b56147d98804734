//! Models from a folder or from the hub, kept in the Hugging Face cache's layout.

mod as_stock;
mod blob;
mod cache;
mod cached_file;
mod checksum;
mod client;
mod download;
mod error;
mod fetch;
mod integrity;
mod names;
mod parallel;
mod parts;
mod pipeline;
mod progress;
mod retry;
mod settings;
mod transfer;
mod wanted;

#[cfg(test)]
mod integrity_tests;
#[cfg(test)]
mod pipeline_tests;
#[cfg(test)]
mod refusal_tests;
#[cfg(test)]
mod stand_in;
#[cfg(test)]
mod test_world;
#[cfg(test)]
mod tests;

pub use as_stock::download_as_stock;
pub use error::HubError;
pub use fetch::{Need, fetch};
pub use integrity::check_file;
pub use parts::{Part, pipeline_settings_files};
pub use pipeline::{download_part, fetch_part, has_variant, is_pipeline};
pub use settings::HubOptions;
pub use wanted::settings_files;
