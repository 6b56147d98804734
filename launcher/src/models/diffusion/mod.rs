//! Stable Diffusion pipelines as diffusers stores them: a folder for each network.

mod describe;
mod files;
mod locate;
mod lora;
mod lora_keys;
mod networks;

use std::path::{Path, PathBuf};

pub use describe::describe;
pub use locate::locate;

/// Where a pipeline's files are.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PipelinePaths {
    /// The folder that holds `model_index.json`.
    pub base: PathBuf,
    pub variant: Option<String>,
    /// Replacements for the base's networks: a folder with a `config.json`, or a weight file.
    pub unet: Option<PathBuf>,
    pub vae: Option<PathBuf>,
    /// A LoRA's file or folder, and its strength.
    pub lora: Option<(PathBuf, f64)>,
}

impl PipelinePaths {
    fn replacement(&self, network: &str) -> Option<&Path> {
        match network {
            "unet" => self.unet.as_deref(),
            "vae" => self.vae.as_deref(),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests;
