//! Image tasks' schema, and the perceptual hash.

use crynux_protocol::description::DType;
use crynux_protocol::images::Picture;
use serde_json::{Value, json};

use super::{ImageTask, PerceptionHash};
use crate::crynux::task::{TaskError, TaskErrorKind};

/// Parses a minimal task with these fields added.
fn parse(fields: Value) -> Result<ImageTask, TaskError> {
    let mut task = json!({"base_model": "a/b", "prompt": "a secret", "task_config": {}});
    task.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    ImageTask::parse(&task.to_string())
}

#[test]
fn the_defaults_match_the_stock_schema() {
    let task =
        parse(json!({"unet": "", "lora": null, "refiner": null, "other": 1})).unwrap().request;
    assert_eq!((task.size.to_string(), task.steps, task.images), ("512x512".into(), 1, 6));
    assert_eq!((task.seed, task.guidance, task.checks_safety), (0, 5.0, true));
    assert_eq!((task.spec.dtype, task.spec.unet), (DType::Float32, None));
    assert_eq!(task.scheduler.class_name(), "DPMSolverMultistepScheduler");
}

#[test]
fn values_are_read_as_the_stock_worker_reads_them() {
    let args = json!({"steps_offset": "1", "beta_end": null, "solver_order": 3, "thresholding": 1});
    let task = parse(json!({
        "base_model": {"name": "a/b", "variant": "fp16"},
        "dtype": "float32",
        "task_config": {"steps": "4.0", "cfg": "7.5", "safety_checker": "off", "image_width": 64.0},
        "scheduler": {"method": "LCMScheduler", "args": args},
        "lora": {"model": "c/d", "weight": 40},
    }));
    let ImageTask { request: task, ignored_fields, unknown_keys } = task.unwrap();
    assert_eq!((task.steps, task.guidance, task.checks_safety), (4, 7.5, false));
    assert_eq!((task.spec.dtype, task.size.width()), (DType::Float16, 64));
    assert_eq!(Value::from(task.scheduler.args), json!({"steps_offset": 1, "thresholding": true}));
    assert_eq!(task.spec.lora.unwrap().strength, 1.0);
    assert_eq!(ignored_fields, ["lora.weight"]);
    assert_eq!(unknown_keys, ["scheduler.args.solver_order"]);
    assert!(
        parse(json!({"lora": {"model": "c/d", "weight": 1}})).unwrap().ignored_fields.is_empty()
    );
}

#[test]
fn an_unknown_key_is_named_at_every_level() {
    let task = parse(json!({
        "base_model": {"name": "a/b", "varient": "fp16"},
        "task_config": {"step": 4},
        "lora": {"model": "c/d", "file": "e"},
        "scheduler": {"method": "LCMScheduler", "args": {"beta": 1}, "arguments": {}},
        "negative": null,
    }));
    let places = "base_model.varient task_config.step lora.file scheduler.args.beta \
                  scheduler.arguments negative";
    assert_eq!(task.unwrap().unknown_keys.join(" "), places);
}

#[test]
fn only_schema_errors_are_invalid_and_each_error_names_its_field() {
    use TaskErrorKind::{ArgsInvalid, Execution};
    let model = json!({"model": "c/d"});
    for (fields, kind, named) in [
        (json!({"version": "4.0.0"}), ArgsInvalid, "version"),
        (json!({"base_model": {"name": ""}}), ArgsInvalid, "base_model.name"),
        (json!({"prompt": ""}), ArgsInvalid, "prompt"),
        (json!({"vae": null}), ArgsInvalid, "vae"),
        (json!({"scheduler": null}), ArgsInvalid, "scheduler"),
        (json!({"scheduler": {}}), ArgsInvalid, "scheduler.method"),
        (json!({"task_config": {"steps": 101}}), ArgsInvalid, "steps"),
        (json!({"task_config": {"seed": 1_u64 << 31}}), ArgsInvalid, "seed"),
        (json!({"task_config": {"num_images": 0}}), ArgsInvalid, "num_images"),
        (json!({"task_config": {"cfg": 20.5}}), ArgsInvalid, "cfg"),
        (json!({"lora": {"model": "c/d", "weight": 0}}), ArgsInvalid, "lora.weight"),
        (json!({"controlnet": model, "textual_inversion": 1}), ArgsInvalid, "textual_inversion"),
        (json!({"controlnet": model}), Execution, "controlnet"),
        (json!({"refiner": model}), Execution, "refiner"),
        (json!({"textual_inversion": "c/d"}), Execution, "textual_inversion"),
        (json!({"task_config": {"image_width": 100}}), Execution, "multiples of 8"),
        (json!({"task_config": {"image_height": -8}}), Execution, "image_height"),
        (json!({"task_config": {"image_width": 4096, "image_height": 2048}}), Execution, "pixels"),
    ] {
        let error = parse(fields.clone()).unwrap_err();
        assert_eq!(error.kind, kind, "{fields}");
        assert!(error.detail.contains(named) && !error.detail.contains("secret"), "{error}");
    }
}

#[test]
fn a_task_for_a_later_release_is_not_supported() {
    for (task, named) in [
        (json!({"version": "3.7.0"}), Some("3.8.0")),
        (json!({"version": "4.0.0"}), Some("newer")),
        (json!({"task_config": {"num_images_per_prompt": 1}}), Some("num_images_per_prompt")),
        (json!({"version": "3.0.0", "strength": 1}), None),
        (json!({"base_model": "a/b", "task_config": {"num_images": 1}}), None),
    ] {
        let refusal = ImageTask::check_release(&task.to_string()).err();
        assert_eq!(refusal.is_some(), named.is_some(), "{task}");
        if let Some((TaskError { kind, detail, .. }, named)) = refusal.zip(named) {
            assert_eq!(kind, TaskErrorKind::Execution);
            assert!(detail.contains(named) && detail.contains("not supported"), "{detail}");
        }
    }
}

#[test]
fn an_image_task_is_detected_by_its_fields() {
    assert!(ImageTask::detect(r#"{"base_model": 1}"#));
    assert!(ImageTask::detect(r#"{"prompt": "a", "task_config": {}}"#));
    assert!(!ImageTask::detect(r#"{"model": "a/b", "messages": [], "base_model": "a/b"}"#));
    assert!(!ImageTask::detect("[]"));
}

/// The hashes are what goimagehash gives for these pictures.
#[test]
fn the_hash_matches_goimagehash() {
    for (width, height, expected) in [
        (64, 64, 0x9517_1517_3575_e50d),
        (512, 512, 0xa69d_634d_17ba_4323),
        (200, 136, 0x8307_0707_070f_1fff),
        (24, 40, 0xaa22_2bd5_a06b_d43f),
        (520, 72, 0x8000_0000_f7ff_ffff),
    ] {
        let level = |at: usize| {
            let (x, y, colour) = (at / 3 % width, at / 3 / width, at % 3);
            ((x * x * (colour + 1) + 3 * x * y + 7 * y * y + 40 * colour) / 29 % 251) as u8
        };
        let picture = Picture { height, width, rgb: (0..width * height * 3).map(level).collect() };
        assert_eq!(PerceptionHash::of(&picture), PerceptionHash(expected), "{width}x{height}");
    }
    assert!(PerceptionHash::of(&Picture { height: 8, width: 8, rgb: vec![0; 192] }).is_blank());
}
