//! The built-in image tasks, and how two sides' images are compared.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::TestCase;
use crate::crynux::task::TaskError;
use crate::crynux::task::image_task::{PerceptionHash, image_path};
use crate::imagegen::{PipelineDefaults, PipelineSpec};
use crate::text::vision_input::{DecodeMode, ImageFile};

/// The Hamming distance allowed between two 64-bit hashes.
///
/// The relay's own threshold is not published, and validators have other
/// cards, so this allows only the least change that there is: two bits trading places.
const MAX_DISTANCE: u32 = 2;

pub(super) fn hash(png: Vec<u8>) -> Result<PerceptionHash, String> {
    let picture = ImageFile::open(png, DecodeMode::Stock).and_then(|file| file.decode());
    picture.map(|picture| PerceptionHash::of(&picture)).map_err(|error| error.to_string())
}

/// Hashes the images that the stock worker has left in `folder`.
pub(super) fn hashes_in(folder: &Path, images: usize) -> Result<Vec<PerceptionHash>, String> {
    let read = |index| {
        let png = fs::read(image_path(folder, index));
        let png = png.map_err(|error| format!("the stock worker left no {index}.png: {error}"))?;
        hash(png).map_err(|why| format!("the stock worker's {index}.png {why}"))
    };
    (0..images).map(read).collect()
}

/// Describes the worst pair, if it is too far apart.
pub(super) fn difference(ours: &[PerceptionHash], stock: &[PerceptionHash]) -> Option<String> {
    let distances = ours.iter().zip(stock).map(|(ours, stock)| ours.distance(*stock));
    let (index, bits) = distances.enumerate().max_by_key(|&(_, bits)| bits)?;
    (bits > MAX_DISTANCE)
        .then(|| format!("image {index} is {bits} bits off, and {MAX_DISTANCE} are allowed"))
}

/// The tasks of one scheduler are adjacent, since the stock worker must load again for each.
pub(super) fn built_in(
    spec: &PipelineSpec,
    defaults: &PipelineDefaults,
) -> Result<Vec<TestCase>, TaskError> {
    let side = defaults.size.width();
    let scene = "a lighthouse on a cliff at dusk, oil painting";
    let weighted = "a (red lighthouse)1.3 on a cliff++ at dusk, fog-, oil painting";
    let long = [scene; 12].join(", and beyond it ");
    let plain = |method: &str| json!({"method": method});
    let (solver, euler) = ("DPMSolverMultistepScheduler", "EulerAncestralDiscreteScheduler");
    let trailing = json!({"method": euler, "args": {"timestep_spacing": "trailing"}});
    let tasks = [
        ("start-up task", weighted, plain(solver), json!({"steps": 40, "safety_checker": false})),
        ("three images", scene, plain(solver), json!({"steps": 12, "num_images": 3})),
        ("long prompt", long.as_str(), plain(solver), json!({"steps": 12})),
        ("odd size", scene, plain(solver), json!({"steps": 12, "image_width": side + 8})),
        ("Euler ancestral", scene, plain(euler), json!({"steps": 30})),
        ("turbo", scene, trailing, json!({"steps": 2, "cfg": 0})),
        ("LCM", scene, plain("LCMScheduler"), json!({"steps": 4, "cfg": 1})),
    ];
    let case = |(seed, (name, prompt, scheduler, own)): (u32, (&str, &str, Value, Value))| {
        let mut config = json!({
            "image_width": side, "image_height": side, "num_images": 1, "cfg": 7, "seed": seed,
        });
        for (key, value) in own.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        let task = json!({
            "base_model": {"name": spec.base, "variant": spec.variant},
            "dtype": spec.dtype.to_string(),
            "prompt": prompt,
            "negative_prompt": "blurry, text",
            "scheduler": scheduler,
            "task_config": config,
        });
        TestCase::new(name, &task.to_string(), &spec.base)
    };
    (1..).zip(tasks).map(case).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_pair_decides() {
        let hashes = |all: [u64; 2]| all.map(PerceptionHash);
        assert_eq!(difference(&hashes([0b0110, 7]), &hashes([0b0101, 7])), None);
        let found = difference(&hashes([1, 0b0011]), &hashes([1, 0b1100])).unwrap();
        assert!(found.starts_with("image 1 is 4 bits off"), "{found}");
    }
}
