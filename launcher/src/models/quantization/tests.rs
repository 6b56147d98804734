//! The formats that each quantiser's settings predict.

use std::fs;

use crynux_protocol::description::{Codes, Format, Offset, Part::*, RowFactor, Scale};
use serde_json::{Value, json};

use super::*;
use crate::models::ModelConfig;

const INT4: Codes = Codes::Integer { bits: 4 };
const INT8: Codes = Codes::Integer { bits: 8 };
const F16: Scale = Scale::Float(DType::Float16);
const BF16: Scale = Scale::Float(DType::BFloat16);
const BLOCK_FP8: Format =
    Format::grouped(Codes::E4m3, 128, Scale::Float(DType::Float32), Offset::None);
const ROW_FP8: Format = Format::per_row(Codes::E4m3);

fn nvfp4(factor: RowFactor) -> Format {
    Format {
        row_factor: Some(factor),
        ..Format::grouped(Codes::E2m1, 16, Scale::E4m3, Offset::None)
    }
}

/// Twelve layers of a Llama, with files beside its `config.json`.
fn load(settings: Value, files: &[(&str, Value)]) -> Result<ModelConfig, ConfigError> {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "llama", "hidden_size": 256, "intermediate_size": 576, "dtype": "bfloat16",
        "num_hidden_layers": 12, "num_attention_heads": 4, KEY: settings,
    });
    for (name, json) in [("config.json", config)].iter().chain(files) {
        fs::write(folder.path().join(name), json.to_string()).unwrap();
    }
    ModelConfig::load(folder.path())
}

fn format(model: &ModelConfig, layer: impl Into<Option<usize>>, part: Part) -> Option<Format> {
    model.description.formats.get(TensorId::weight(layer.into(), part))
}

fn compressed(format: &str, weights: Value) -> Value {
    json!({
        "quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    })
}

#[test]
fn each_method_predicts_its_format() {
    let int4 = |columns, offset| Format::grouped(INT4, columns, F16, offset);
    for (settings, expected) in [
        (json!({"quant_method": "fp8", "weight_block_size": [128, 128]}), BLOCK_FP8),
        (json!({"quant_method": "fp8", "activation_scheme": "static"}), ROW_FP8),
        (json!({"quant_method": "fbgemm_fp8"}), ROW_FP8),
        (json!({"quant_method": "gptq", "bits": 4, "group_size": 128}), int4(128, Offset::None)),
        (json!({"quant_method": "gptq", "group_size": 96}), int4(32, Offset::None)),
        (
            json!({"quant_method": "gptq", "group_size": -1, "desc_act": true}),
            Format::per_row(INT4),
        ),
        (
            json!({"quant_method": "gptq", "group_size": -1, "sym": false}),
            int4(128, Offset::ZeroPoint),
        ),
        (
            json!({"quant_method": "gptq", "group_size": 32, "desc_act": true}),
            Format { is_permuted: true, ..int4(32, Offset::None) },
        ),
        (json!({"quant_method": "awq", "version": "GEMM"}), int4(128, Offset::ZeroPoint)),
        (json!({"quant_method": "auto-round", "group_size": 64}), int4(64, Offset::None)),
        (json!({"quant_algo": "NVFP4", "ignore": ["lm_head"]}), nvfp4(RowFactor::Multiplies)),
        (compressed("int-quantized", json!({"strategy": "channel"})), Format::per_row(INT8)),
        (
            compressed(
                "pack-quantized",
                json!({"num_bits": 4, "group_size": 32, "symmetric": false}),
            ),
            Format::grouped(INT4, 32, BF16, Offset::ZeroPoint),
        ),
        (
            compressed(
                "nvfp4-pack-quantized",
                json!({"type": "float", "num_bits": 4, "group_size": 16}),
            ),
            nvfp4(RowFactor::Divides),
        ),
        (
            compressed(
                "mxfp4-pack-quantized",
                json!({"type": "float", "num_bits": 4, "group_size": 32}),
            ),
            Format::MXFP4,
        ),
    ] {
        let model = load(settings.clone(), &[]).unwrap();
        assert_eq!(format(&model, 11, Query), Some(expected), "{settings}");
        assert_eq!(model.description.formats.iter().count(), 12 * 7, "{settings}");
    }
}

#[test]
fn the_quantisers_own_files_count_where_config_json_says_nothing() {
    for (name, settings, codes) in [
        (MODELOPT_FILE, json!({"quantization": {"quant_algo": "FP8"}}), Codes::E4m3),
        (GPTQ_FILE, json!({"bits": 8, "group_size": 32, "desc_act": false}), INT8),
        (AWQ_FILE, json!({"w_bit": 4, "q_group_size": 64, "zero_point": true}), INT4),
    ] {
        let model = load(Value::Null, &[(name, settings)]).unwrap();
        assert_eq!(format(&model, 0, Down).unwrap().codes, codes);
        assert_eq!(format(&model, None, Head), None);
    }
}

/// Qwen's own GPTQ checkpoints have such entries.
#[test]
fn an_entry_of_dynamic_quantises_neither_the_head_nor_the_embedding() {
    let dynamic = json!({"lm_head": {}, "model.embed_tokens": {}, "-:.*attn.*": {}});
    let model = load(json!({"quant_method": "gptq", "dynamic": dynamic}), &[]).unwrap();
    let parts = BTreeSet::from_iter(model.description.formats.iter().map(|(id, _)| id.part));
    assert_eq!(parts, BTreeSet::from([Gate, Up, Down]));
}

#[test]
fn each_methods_lists_and_patterns_choose_the_modules() {
    let group = |bits, targets| json!({"targets": targets, "weights": {"num_bits": bits}});
    // All leave layer 1 alone, and give every other down projection 8 bits.
    for settings in [
        json!({"quant_method": "gptq", "lm_head": true,
               "dynamic": {r"-:.*\.1\.": {}, "+:.*down_proj": {"bits": 8}}}),
        json!({"quant_method": "auto-round", "extra_config": {
            "model.layers.1": {"bits": 16, "data_type": "float"},
            ".*mlp.down.*": {"bits": 8}, "lm_head": {"bits": 4}}}),
        json!({"quant_method": "compressed-tensors", "format": "pack-quantized",
               "ignore": [r"re:(?!.*layers\.1\d).*layers\.1", "model.layers.10.mlp"],
               "config_groups": {"a": group(4, ["Linear"]), "b": group(8, ["re:.*down_proj$"])}}),
    ] {
        let model = load(settings.clone(), &[]).unwrap();
        let codes = |layer, part| format(&model, layer, part).map(|format| format.codes);
        let found = [(Some(1), Down), (Some(10), Down), (Some(10), Up), (None, Head)];
        let expected = [None, Some(INT8), Some(INT4), Some(INT4)];
        assert_eq!(found.map(|(layer, part)| codes(layer, part)), expected, "{settings}");
    }
    for settings in [
        json!({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.1.", "mlp.gate"]}),
        json!({"quant_method": "awq", "modules_to_not_convert": ["layers.1"]}),
        json!({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*layers.1.*", "lm_head"]}),
    ] {
        let model = load(settings.clone(), &[]).unwrap();
        assert_eq!(format(&model, 1, Gate), None, "{settings}");
        assert_eq!(model.description.formats.iter().count(), 11 * 7, "{settings}");
    }
}

#[test]
fn what_does_not_run_is_refused_by_name_with_advice() {
    let with = |mut settings: Value, key: &str, value| {
        settings[key] = value;
        settings
    };
    let int8 = || compressed("int-quantized", json!({}));
    for (settings, named) in [
        (json!({"quant_method": "bitsandbytes", "load_in_4bit": true}), "bitsandbytes"),
        (json!({"quant_method": "mxfp8"}), "mxfp8"),
        (json!({"group_size": 64, "bits": 4}), "MLX"),
        (json!({"quant_method": "awq", "version": "gemv"}), "gemv"),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), "marlin"),
        (json!({"quant_method": "gptq", "is_marlin_format": true}), "Marlin"),
        (json!({"quant_method": "gptq", "bits": 7}), "`bits` = 7"),
        (json!({"quant_method": "gptq", "group_size": 8}), "`group_size` = 8"),
        (json!({"quant_method": "gptq", "group_size": 0}), "`group_size` = 0"),
        (json!({"quant_method": "auto-round", "data_type": "mx_fp"}), "mx_fp"),
        (json!({"quant_method": "auto-round", "rotation_config": {"a": 1}}), "rotation"),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), "e5m2"),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}), "NVFP4_AWQ"),
        (compressed("marlin-24", json!({})), "marlin-24"),
        (compressed("mxfp8-quantized", json!({})), "mxfp8"),
        (with(int8(), "transform_config", json!({"config_groups": {}})), "transform_config"),
        (with(int8(), "sparsity_config", json!({"format": "sparse-24-bitmask"})), "sparse-24"),
    ] {
        let message = load(settings, &[]).unwrap_err().to_string();
        assert!(message.contains(named) && message.contains("--quantize"), "{message}");
    }
    let message = load(with(int8(), "ignore", json!(["re:("])), &[]).unwrap_err().to_string();
    assert!(message.contains(r#"the pattern "(""#), "{message}");
}

#[test]
fn a_pattern_that_backtracks_without_end_matches_nothing() {
    let settings = json!({"quant_method": "gptq", "dynamic": {r"-:((.*)*)*\1\d{9}": {}}});
    assert_eq!(load(settings, &[]).unwrap().description.formats.iter().count(), 12 * 7);
}

#[test]
fn a_quantised_model_is_never_float32_by_itself() {
    let config = json!({"model_type": "llama", "dtype": "float32", KEY: {"quant_method": "awq"}});
    let model = ModelConfig::from_json(config.as_object().unwrap()).unwrap();
    assert_eq!(model.auto_dtype(Path::new("absent")), DType::BFloat16);
}

#[test]
#[ignore = "needs ../shared"]
fn real_quantised_configurations_are_described() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/more-configs");
    for (name, counts) in [
        ("Qwen--Qwen3-32B-FP8", vec![(BLOCK_FP8, 64 * 7)]),
        ("Qwen--Qwen3-30B-A3B-FP8", vec![(BLOCK_FP8, 48 * 7)]),
        ("nvidia--Llama-3.1-70B-Instruct-FP8", vec![(ROW_FP8, 80 * 7)]),
        (
            "nvidia--Qwen3.6-27B-NVFP4",
            vec![(ROW_FP8, 48 * 5 + 16 * 4), (nvfp4(RowFactor::Multiplies), 64 * 3 + 1)],
        ),
    ] {
        let mut found = BTreeMap::new();
        for (_, format) in ModelConfig::load(&root.join(name)).unwrap().description.formats.iter() {
            *found.entry(format).or_insert(0) += 1;
        }
        assert_eq!(found, BTreeMap::from_iter(counts), "{name}");
    }
}
