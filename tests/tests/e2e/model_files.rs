//! A model's settings as Python and the quantisers write them.

use std::fs;
use std::path::Path;

use crynux_tests::{Launch, Tiny};
use serde_json::json;

const WEIGHTS: &str = "model.safetensors";

fn plan(model: &Path) -> Launch {
    Launch::new("plan").on_cpu(1).option("--model", model)
}

fn run(model: &Path) -> Launch {
    Launch::run_on_cpu(1).option("--model", model).args(["--prompt", "Hi", "--max-new-tokens", "8"])
}

/// Adds entries at the end of a JSON object, which need not exist yet.
fn append(path: &Path, entries: &str) {
    let text = fs::read_to_string(path).unwrap_or(r#"{"unread": 0}"#.into());
    let open = text.trim_end().strip_suffix('}').unwrap();
    fs::write(path, format!("{open}, {entries}}}")).unwrap();
}

#[test]
fn an_unsupported_quantisation_refuses_a_plan_unless_the_weights_are_plain() {
    for (file, entries) in [
        ("hf_quant_config.json", r#""quantization": {"quant_algo": "W4A8_AWQ"}"#),
        ("hf_quant_config.json", r#""quant_algo": "MXFP8""#),
        ("quantize_config.json", r#""bits": 4, "checkpoint_format": "marlin""#),
        ("quant_config.json", r#""w_bit": 4, "version": "GEMV""#),
        ("config.json", r#""quantization": {"group_size": 64, "bits": 4}"#),
        ("config.json", r#""text_config": {"quantization": {"bits": 4}}"#),
        (
            "config.json",
            r#""compression_config": {"sparsity_config": {"format": "sparse-bitmask"}}"#,
        ),
    ] {
        let model = Tiny::get().copy_of("llama");
        append(&model.path().join(file), entries);
        plan(model.path()).succeeds();
        fs::remove_file(model.path().join(WEIGHTS)).unwrap();
        plan(model.path()).fails_with(&[file, "not supported", "--quantize"]);
    }
}

#[test]
fn a_calibrated_cache_alone_is_no_quantisation() {
    let model = Tiny::get().copy_of("llama");
    fs::remove_file(model.path().join(WEIGHTS)).unwrap();
    let settings = r#""quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}"#;
    append(&model.path().join("hf_quant_config.json"), settings);
    plan(model.path()).succeeds();
}

#[test]
fn quantised_weights_refuse_a_plan_without_any_other_sign() {
    let model = Tiny::get().copy_of("llama");
    let matrix = |layer: usize| {
        let stored = json!({"dtype": "F8_E4M3", "shape": [1], "data_offsets": [layer, layer + 1]});
        (format!("model.layers.{layer}.mlp.down_proj.weight"), stored)
    };
    let header = serde_json::Value::from_iter((0..8).map(matrix)).to_string();
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 8]].concat();
    fs::write(model.path().join(WEIGHTS), file).unwrap();
    plan(model.path()).fails_with(&["down_proj.weight is F8_E4M3", "quantization_config"]);
}

#[test]
fn numbers_that_are_not_finite_may_stand_in_any_file() {
    let (tiny, entries) = (Tiny::made_by("vision"), r#""a": [Infinity, -Infinity], "b": NaN"#);
    let (model, picture) = (tiny.copy_of("qwen2-5-vl"), tempfile::NamedTempFile::new().unwrap());
    let mut encoder = png::Encoder::new(picture.reopen().unwrap(), 16, 16);
    encoder.set_color(png::ColorType::Grayscale);
    encoder.write_header().unwrap().write_image_data(&Vec::from_iter(0..=255)).unwrap();
    let answer = || run(model.path()).option("--image", picture.path()).succeeds();
    let expected = answer();
    for stem in ["", "generation_", "tokenizer_", "preprocessor_", "processor_"] {
        append(&model.path().join(format!("{stem}config.json")), entries);
    }
    append(&model.path().join("generation_config.json"), r#""max_time": Infinity"#);
    append(&model.path().join("preprocessor_config.json"), r#""max_pixels": Infinity"#);
    assert_eq!(answer(), expected);
}

#[test]
fn a_setting_that_must_be_finite_is_refused_by_its_key() {
    for (file, entry, cause) in [
        ("config.json", r#""rms_norm_eps": NaN"#, "`rms_norm_eps` = NaN"),
        ("generation_config.json", r#""repetition_penalty": Infinity"#, "repetition_penalty"),
    ] {
        let model = Tiny::get().copy_of("llama");
        append(&model.path().join(file), entry);
        run(model.path()).fails_with(&[cause]);
    }
}
