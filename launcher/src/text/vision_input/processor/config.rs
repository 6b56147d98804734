//! Reads a model's image processor config, over the defaults of the processor's class.

use std::path::Path;

use crynux_protocol::description::{TowerKind, Vision};
use crynux_resize::Filter;
use serde_json::Value;

use super::gemma::Markers;
use super::layout::ImageLayout;
use super::settings::{ImageProcessorFile, ProcessorFile};
use crate::text::prompt::{Tokenizer, read_json};
use crate::util::python_json;

const CLIP_MEAN: [f64; 3] = [0.48145466, 0.4578275, 0.40821073];
const CLIP_STD: [f64; 3] = [0.26862954, 0.26130258, 0.27577711];

pub struct ProcessorConfig {
    pub layout: ImageLayout,
    pub filter: Filter,
    /// For each channel, the normalised value of each byte.
    pub levels: [Vec<f32>; 3],
}

impl ProcessorConfig {
    pub fn load(folder: &Path, vision: &Vision, tokenizer: &Tokenizer) -> Result<Self, String> {
        let mut file: ProcessorFile =
            read_json(&folder.join("processor_config.json")).map_err(|error| error.to_string())?;
        let saved = match file.image_processor.take() {
            Some(nested) => Some(nested),
            None => read_json(&folder.join("preprocessor_config.json"))
                .map_err(|error| error.to_string())?,
        };
        let mut saved = saved.ok_or("preprocessor_config.json is missing")?;
        replace_infinity(saved.get_mut("max_pixels"));
        replace_infinity(saved.get_mut("size").and_then(|size| size.get_mut("longest_edge")));
        let mut saved = ImageProcessorFile::read(&saved)?;
        if saved.do_resize == Some(false) {
            return Err("do_resize must be true".into());
        }
        let (layout, filter, levels) = match vision.design {
            TowerKind::Tiled { .. } => {
                saved.check_class(&["Idefics3", "SmolVLM"])?;
                let tiles = saved.tiles(file.image_seq_len.unwrap_or(169), vision)?;
                (ImageLayout::Tiles(tiles), Filter::Lanczos, saved.levels([0.5; 3], [0.5; 3]))
            }
            TowerKind::Siglip { side } => {
                saved.check_class(&["Gemma3"])?;
                let tokens = file.image_seq_length.unwrap_or(256);
                let square = saved.square(side, tokens, vision, Markers::of(tokenizer)?)?;
                (square, Filter::Bilinear, saved.levels([0.5; 3], [0.5; 3]))
            }
            TowerKind::Gemma4(tower) => {
                saved.check_class(&["Gemma4"])?;
                saved.do_normalize.get_or_insert(false);
                let budget = saved.budget(tower, vision, Markers::of(tokenizer)?)?;
                (budget, Filter::Bicubic, saved.levels([0.0; 3], [1.0; 3]))
            }
            TowerKind::Pixtral(_) => {
                saved.check_class(&["Pixtral"])?;
                let levels = saved.levels(CLIP_MEAN, CLIP_STD);
                (ImageLayout::Rows(saved.rows(file, vision)?), Filter::Bicubic, levels)
            }
            TowerKind::Windowed { .. } | TowerKind::Interpolated { .. } => {
                saved.check_class(&["Qwen2VL"])?;
                let levels = saved.levels(CLIP_MEAN, CLIP_STD);
                (ImageLayout::Grid(saved.grid(vision)?), Filter::Bicubic, levels)
            }
        };
        if !levels.iter().flatten().all(|level| level.is_finite()) {
            return Err("image_std and rescale_factor must not be 0".into());
        }
        // The values of Pillow's `Resampling`.
        let filter = match saved.resample {
            None => filter,
            Some(1) => Filter::Lanczos,
            Some(2) => Filter::Bilinear,
            Some(3) => Filter::Bicubic,
            Some(other) => return Err(format!("resample must be 1, 2 or 3, not {other}")),
        };
        Ok(Self { layout, filter, levels })
    }
}

fn replace_infinity(limit: Option<&mut Value>) {
    if let Some(limit) = limit
        && python_json::non_finite(limit) == Some(python_json::INFINITY)
    {
        *limit = usize::MAX.into();
    }
}
