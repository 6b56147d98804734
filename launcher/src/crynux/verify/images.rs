//! The built-in image tasks.

use serde_json::{Value, json};

use super::TestCase;
use crate::crynux::task::TaskError;
use crate::imagegen::{PipelineDefaults, PipelineSpec};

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
        (
            "heartbeat",
            weighted,
            plain(solver),
            json!({"steps": 25, "cfg": 0, "safety_checker": false}),
        ),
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
