//! The memory that each unit needs. Attention is fused, so all of it grows with the pixels alone.

use super::{Clip, Component, FeatureMap, Pipeline, UnetBlock};
use crate::description::DType;

/// The prompt and the negative one.
const BATCH: u64 = 2;
/// The longest prompt that memory is budgeted for.
const PROMPT_POSITIONS: u64 = 1 << 13;
/// The UNet's peak, in activations of a block's width. A transformer's feed-forward holds 20 at
/// once, and the rest is for a convolution's workspace and the allocator's gaps.
const UNET_ACTIVATIONS: u64 = 32;
/// The VAE's peak, in its largest activation: a layer's input, two copies in its norm, and a
/// workspace.
const VAE_ACTIVATIONS: u64 = 5;
/// A float32 image, on its way to bytes.
const PICTURE_BYTES_PER_PIXEL: u64 = 4 * 3 * 4;
/// The latents, noise and a scheduler's estimates.
const LATENT_COPIES: u64 = 16;

/// The smallest part that is placed on a rank: a text encoder, a block of the UNet, the VAE or the
/// safety checker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unit {
    pub name: String,
    pub is_of_unet: bool,
    pub parameters: u64,
    pub weight_bytes: u64,
    /// What it keeps until the rank's last unit has run, such as skip connections.
    pub kept_bytes: u64,
    /// Its peak of temporary memory while it runs.
    pub scratch_bytes: u64,
}

impl Pipeline {
    /// The units in the order in which they run, with their memory for one image of this many
    /// pixels.
    pub fn units(&self, dtype: DType, pixels: usize) -> Vec<Unit> {
        let unit = |component| {
            let bytes = self.dtype_of(component, dtype).bytes() as u64;
            let sizes: Vec<u64> =
                self.parameters(component).iter().map(|it| it.elements()).collect();
            let parameters = sizes.iter().sum();
            let (kept_bytes, running) = self.activations(component, bytes, pixels as u64);
            // Loading copies a weight to convert, adapt or rearrange it.
            let loading = 3 * 4 * sizes.iter().max().unwrap_or(&0);
            Unit {
                name: self.display_name(component),
                is_of_unet: matches!(component, Component::Unet(_)),
                parameters,
                weight_bytes: parameters * bytes,
                kept_bytes,
                scratch_bytes: running.max(loading),
            }
        };
        self.components().into_iter().map(unit).collect()
    }

    fn display_name(&self, component: Component) -> String {
        match component {
            Component::Encoder(0) => "text encoder".into(),
            Component::Encoder(_) => "second text encoder".into(),
            Component::Unet(block) => format!("UNet {}", self.unet.name(block)),
            Component::Vae => "VAE".into(),
            Component::SafetyChecker => "safety checker".into(),
        }
    }

    /// The bytes that a component keeps, and those that it needs besides while it runs.
    fn activations(&self, component: Component, bytes: u64, pixels: u64) -> (u64, u64) {
        let latents = pixels.div_ceil(self.pixels_per_latent().pow(2) as u64);
        let picture = pixels * PICTURE_BYTES_PER_PIXEL;
        match component {
            Component::Encoder(index) => {
                let encoder = &self.encoders[index];
                let context = BATCH * PROMPT_POSITIONS * encoder.clip.width as u64 * bytes;
                // The task has one copy, and the graph another.
                (2 * context, 2 * context + clip_bytes(&encoder.clip, encoder.positions))
            }
            // A graph keeps the memory of its whole step, also while the VAE runs.
            Component::Unet(UnetBlock::Down(0)) => {
                let state = LATENT_COPIES * latents * self.unet.latent_channels as u64 * 4;
                (state + self.unet_elements(latents) * bytes, 0)
            }
            Component::Unet(_) => (0, 0),
            Component::Vae => {
                let widths = &self.vae.widths;
                let elements = |level: usize| {
                    let width = widths[level].max(widths[level.saturating_sub(1)]);
                    (latents << (2 * level)) * width as u64
                };
                // Attention runs on the latents' grid, with its three projections side by side.
                let largest = (0..widths.len()).map(elements).fold(2 * elements(0), u64::max);
                (0, VAE_ACTIVATIONS * largest * bytes + picture)
            }
            Component::SafetyChecker => {
                let own = self.checker.iter().map(|it| clip_bytes(&it.clip, it.positions()));
                (0, picture + own.sum::<u64>())
            }
        }
    }

    /// Every skip connection, and the peak of the most demanding block.
    fn unet_elements(&self, latents: u64) -> u64 {
        let unet = &self.unet;
        let elements =
            |map: FeatureMap| latents.div_ceil(1 << (2 * map.level)) * map.channels as u64;
        let skips: u64 = unet.skips(UnetBlock::Middle).into_iter().map(elements).sum();
        let peak = |level: usize| {
            let channels = unet.levels[level].width;
            let widest = channels.max(unet.input(UnetBlock::Up(level)).channels.div_ceil(2));
            let keys_and_values = 2 * PROMPT_POSITIONS * channels as u64;
            UNET_ACTIVATIONS * elements(FeatureMap { level, channels: widest }) + keys_and_values
        };
        BATCH * (skips + (0..unet.levels.len()).map(peak).max().unwrap_or(0))
    }
}

/// One sequence in float32, with attention's scores.
fn clip_bytes(clip: &Clip, positions: usize) -> u64 {
    let row = 8 * clip.width + 4 * clip.intermediate + 2 * clip.heads * positions;
    4 * positions as u64 * row as u64
}
