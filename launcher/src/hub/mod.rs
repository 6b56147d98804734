//! Models from a folder or from the hub, kept in the Hugging Face cache's layout.

mod as_stock;
mod cache;
mod client;
mod download;
mod error;
mod fetch;
mod names;
mod parts;
mod pipeline;
mod progress;
mod settings;
mod wanted;

#[cfg(test)]
mod pipeline_tests;
#[cfg(test)]
mod stand_in;
#[cfg(test)]
mod tests;

pub use as_stock::download_as_stock;
pub use error::HubError;
pub use fetch::{Need, fetch};
pub use parts::{Part, pipeline_settings_files};
pub use pipeline::{download_part, fetch_part, has_variant, is_pipeline};
pub use settings::HubOptions;
pub use wanted::settings_files;
