//! Image generation: CLIP, the UNet, the denoising steps, the VAE and the safety checker.
//!
//! An image's activations are contiguous `[batch, height, width, channels]`. That is the layout of
//! the fastest convolutions, a transformer's too, and the one in which tensors travel, so a cut
//! between two ranks changes no kernel. Only latents are `[1, channels, height, width]`.

mod clip;
mod denoise;
mod graph;
mod module;
mod noise;
mod ops;
mod prompts;
mod safety_checker;
mod shard;
mod stage;
mod unet;
mod vae;

pub use shard::PipelineShard;
