//! The keys of a processor's files, and the layouts and levels that they give.

use std::array;

use crynux_protocol::description::{Gemma4Tower, Vision};
use serde::Deserialize;
use serde_json::{Value, json};

use super::gemma::Markers;
use super::grid::Grid;
use super::layout::ImageLayout;
use super::pixtral::Rows;
use super::tiles::Tiles;
use crate::models::{DEFAULT_SOFT_TOKENS, SOFT_TOKENS};
use crate::text::prompt::JsonObject;
use crate::text::vision_input::{MAX_SIDE, Size};
use crate::util::python_json;

#[derive(Default, Deserialize)]
pub struct ProcessorFile {
    pub image_processor: Option<JsonObject>,
    pub image_seq_len: Option<usize>,
    pub image_seq_length: Option<usize>,
    /// Other families' processors may have these keys too, in other forms.
    patch_size: Option<Value>,
    spatial_merge_size: Option<Value>,
    image_break_token: Option<String>,
    image_end_token: Option<String>,
}

#[derive(Deserialize)]
pub struct ImageProcessorFile {
    image_processor_type: Option<String>,
    pub do_resize: Option<bool>,
    pub resample: Option<u8>,
    size: Option<SizeDict>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    pub do_normalize: Option<bool>,
    image_mean: Option<PerChannel>,
    image_std: Option<PerChannel>,
    do_image_splitting: Option<bool>,
    max_image_size: Option<SizeDict>,
    min_pixels: Option<usize>,
    max_pixels: Option<usize>,
    patch_size: Option<PatchSize>,
    merge_size: Option<usize>,
    do_pan_and_scan: Option<bool>,
    do_center_crop: Option<bool>,
    pooling_kernel_size: Option<usize>,
    max_soft_tokens: Option<usize>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct SizeDict {
    shortest_edge: Option<usize>,
    longest_edge: Option<usize>,
    height: Option<usize>,
    width: Option<usize>,
}

/// Pixtral's image processor has both sides, which its processor overrules.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(untagged)]
enum PatchSize {
    Side(usize),
    Sides { height: usize, width: usize },
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged)]
enum PerChannel {
    All(f64),
    Each([f64; 3]),
}

impl ImageProcessorFile {
    /// serde's error names no key, so the one at fault is found by reading each alone.
    pub fn read(saved: &JsonObject) -> Result<Self, String> {
        Self::deserialize(saved).map_err(|error| {
            let is_wrong =
                |(key, value): &(&String, &Value)| Self::deserialize(json!({*key: value})).is_err();
            match saved.iter().find(is_wrong) {
                Some((key, value)) => {
                    format!(
                        "the image processor's {key} cannot be {:.60}",
                        python_json::to_python_string(value)
                    )
                }
                None => error.to_string(),
            }
        })
    }

    pub fn check_class(&self, known: &[&str]) -> Result<(), String> {
        let Some(class) = &self.image_processor_type else { return Ok(()) };
        match class.trim_end_matches("Fast").strip_suffix("ImageProcessor") {
            Some(name) if known.contains(&name) => Ok(()),
            _ => Err(format!("the class {class} is not supported for this family")),
        }
    }

    pub fn tiles(&self, tokens: usize, vision: &Vision) -> Result<Tiles, String> {
        let edge = |name, edges: Option<SizeDict>, default| {
            let edge = edges.map_or(Some(default), |edges| edges.longest_edge);
            edge.filter(|edge| (1..=MAX_SIDE).contains(edge))
                .ok_or_else(|| format!("{name} needs a longest_edge from 1 to {MAX_SIDE}"))
        };
        let side = edge("max_image_size", self.max_image_size, 364)?;
        let tile_tokens = (side / vision.patch / vision.merge).pow(2);
        if tile_tokens != tokens || tokens == 0 {
            return Err(format!(
                "image_seq_len is {tokens}, but a tile makes {tile_tokens} tokens"
            ));
        }
        let longest = edge("size", self.size, 4 * 364)?;
        Ok(Tiles { longest, side, splits: self.do_image_splitting != Some(false), tokens })
    }

    pub fn grid(&self, vision: &Vision) -> Result<Grid, String> {
        let cell = self.cell(14, ("merge_size", self.merge_size.unwrap_or(2)), vision)?;
        let (shortest_edge, longest_edge) = (Some(56 * 56), Some(28 * 28 * 1280));
        let edges =
            self.size.unwrap_or(SizeDict { shortest_edge, longest_edge, ..Default::default() });
        match (self.min_pixels.or(edges.shortest_edge), self.max_pixels.or(edges.longest_edge)) {
            (Some(min_pixels @ 1..), Some(max_pixels @ 1..)) => {
                Ok(Grid { cell, min_pixels, max_pixels })
            }
            _ => Err("size needs a shortest_edge and a longest_edge above 0".into()),
        }
    }

    pub fn square(
        &self,
        patches: usize,
        tokens: usize,
        vision: &Vision,
        markers: Markers,
    ) -> Result<ImageLayout, String> {
        if self.do_pan_and_scan == Some(true) {
            return Err("do_pan_and_scan is not implemented".into());
        }
        let across = patches / vision.merge;
        if tokens != across * across {
            return Err(format!(
                "image_seq_length is {tokens}, but an image makes {}",
                across * across
            ));
        }
        match self.size.map_or((Some(224), Some(224)), |size| (size.height, size.width)) {
            (Some(side), width) if width == Some(side) && side / vision.patch == patches => {
                Ok(ImageLayout::Square { side, across, markers })
            }
            _ => Err(format!("size needs a height and a width of {}", patches * vision.patch)),
        }
    }

    pub fn budget(
        &self,
        tower: Gemma4Tower,
        vision: &Vision,
        markers: Markers,
    ) -> Result<ImageLayout, String> {
        let merge = ("pooling_kernel_size", self.pooling_kernel_size.unwrap_or(3));
        // The tower has taken any valid number from these files.
        let max_tokens = self.max_soft_tokens.unwrap_or(DEFAULT_SOFT_TOKENS);
        if max_tokens != tower.max_tokens {
            return Err(format!(
                "max_soft_tokens must be one of {SOFT_TOKENS:?}, not {max_tokens}"
            ));
        }
        Ok(ImageLayout::Budget { cell: self.cell(16, merge, vision)?, max_tokens, markers })
    }

    pub fn rows(&self, file: ProcessorFile, vision: &Vision) -> Result<Rows, String> {
        if self.do_center_crop == Some(true) {
            return Err("do_center_crop is not implemented".into());
        }
        let size = |given: Option<Value>, default| given.map_or(Some(default), |it| it.as_u64());
        let cell = size(file.patch_size, 16).zip(size(file.spatial_merge_size, 1));
        let cell = cell.and_then(|(patch, merge)| patch.checked_mul(merge));
        if cell != Some((vision.patch * vision.merge) as u64) {
            return Err("patch_size and spatial_merge_size are not those of config.json".into());
        }
        let sides = self.size.map_or((Some(1024), Some(1024)), |size| {
            (size.longest_edge.or(size.height), size.longest_edge.or(size.width))
        });
        let (Some(height @ 1..), Some(width @ 1..)) = sides else {
            return Err("size needs a longest_edge, or a height and a width, above 0".into());
        };
        Ok(Rows {
            cell: vision.patch * vision.merge,
            max_size: Size { height, width },
            row_end: file.image_break_token.unwrap_or("[IMG_BREAK]".into()),
            image_end: file.image_end_token.unwrap_or("[IMG_END]".into()),
        })
    }

    /// The side of a token in pixels, if the processor agrees with the tower.
    fn cell(
        &self,
        default_patch: usize,
        (key, merge): (&str, usize),
        vision: &Vision,
    ) -> Result<usize, String> {
        let patch = self.patch_size.unwrap_or(PatchSize::Side(default_patch));
        if (patch, merge) != (PatchSize::Side(vision.patch), vision.merge) {
            return Err(format!("patch_size and {key} are not those of config.json"));
        }
        Ok(vision.patch * merge)
    }

    /// The lookup tables for rescaling and normalising. When both are on, the rescaling is folded
    /// into the mean and the standard deviation.
    pub fn levels(&self, mean: [f64; 3], std: [f64; 3]) -> [Vec<f32>; 3] {
        let factor = self.rescale_factor.unwrap_or(1.0 / 255.0);
        let factor = if self.do_rescale == Some(false) { 1.0 } else { factor };
        let scaled = |given, default: [f64; 3]| {
            let values = match given {
                None => default,
                Some(PerChannel::All(value)) => [value; 3],
                Some(PerChannel::Each(values)) => values,
            };
            values.map(|value| value as f32 * (1.0 / factor) as f32)
        };
        let (mean, std) = (scaled(self.image_mean, mean), scaled(self.image_std, std));
        let level = |channel: usize, byte: u8| match self.do_normalize {
            Some(false) => f32::from(byte) * factor as f32,
            _ => (f32::from(byte) - mean[channel]) / std[channel],
        };
        array::from_fn(|channel| (0..=u8::MAX).map(|byte| level(channel, byte)).collect())
    }
}
