//! Each known difference, beside the cases next to it that match.

use std::fs;

use crynux_protocol::description::DType;
use crynux_protocol::message::Device;
use crynux_protocol::weights::Weights;
use serde_json::{Value, json};

use super::*;
use crate::devices::{Machine, Platform, Slot};
use crate::models::{FileSet, ModelConfig};
use crate::planner::PlanOptions;
use crate::text::llm::Llm;

fn cards(count: usize) -> Machine {
    machine((0..count).map(|index| Device::Cuda { uuid: format!("GPU-{index}") }))
}

fn cpu_ranks(count: usize) -> Machine {
    machine(vec![Device::Cpu { threads: 1 }; count])
}

fn machine(devices: impl IntoIterator<Item = Device>) -> Machine {
    let slot = |device| Slot { device, ..Slot::cpu("A device".into(), 1, 1 << 36) };
    Machine {
        slots: devices.into_iter().map(slot).collect(),
        platform: Platform::Linux,
        replicas: 1,
        links: None,
    }
}

/// A config that tensor parallel can split over two ranks, but not over three.
fn decoder(model_type: &str) -> Value {
    json!({
        "model_type": model_type, "hidden_size": 128, "intermediate_size": 256,
        "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2,
        "vocab_size": 64, "max_position_embeddings": 512,
    })
}

fn task(settings: &Value, has_image: bool) -> LlmTask {
    task_for("3.5.0", settings, has_image)
}

fn task_for(version: &str, settings: &Value, has_image: bool) -> LlmTask {
    let image = json!([{"type": "image", "base64": "AAAA"}]);
    let messages = json!([{"role": "user", "content": if has_image { image } else { "a".into() }}]);
    let task = json!({
        "version": version, "model": "a/b", "messages": messages, "generation_config": settings,
    });
    LlmTask::parse(&task.to_string()).unwrap()
}

/// `generation` is the model's own `generation_config.json`.
fn open(config: &Value, generation: Value, machine: &Machine) -> StockLlm {
    let folder = tempfile::tempdir().unwrap();
    let words = json!({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}});
    fs::write(folder.path().join("tokenizer.json"), words.to_string()).unwrap();
    fs::write(folder.path().join("generation_config.json"), generation.to_string()).unwrap();
    let config = ModelConfig::from_json(config.as_object().unwrap()).unwrap();
    let (path, options) = (folder.path().into(), PlanOptions::default());
    let (files, dtype) = (FileSet::of_settings(Vec::new), Some(DType::BFloat16));
    let llm = Llm::new(path, files, config, Weights::Random, dtype, machine, &options).unwrap();
    let llm = StockLlm::new(llm);
    llm.tokenizer().unwrap();
    llm
}

fn reason(config: &Value, generation: Value, machine: &Machine, task: &LlmTask) -> &'static str {
    open(config, generation, machine).differs_from_stock(task).unwrap_or_default()
}

#[test]
fn cards_choose_tokens_on_the_host_where_the_stock_worker_does() {
    let (llama, greedy) = (decoder("llama"), json!({"temperature": 0.5}));
    let others =
        [json!({"do_sample": true}), json!({"num_beams": 2}), json!({"repetition_penalty": 1.1})];
    for (version, machine, text, with_image) in [
        ("3.5.0", cards(1), false, true),
        ("3.5.0", cards(2), true, true),
        ("3.5.0", cards(3), false, true),
        ("3.5.0", cpu_ranks(2), false, false),
        ("3.8.0", cards(2), false, false),
    ] {
        let on_host = |own, asked| {
            let (llm, task) = (open(&llama, own, &machine), task_for(version, asked, false));
            assert_eq!(llm.differs_from_stock(&task), None);
            assert_eq!(llm.samples_on_host(&task_for(version, asked, true)), with_image);
            llm.prepare(&task).unwrap().job().sampling.on_host
        };
        assert!(!on_host(json!({}), &greedy));
        for settings in &others {
            // The model's own settings count as much as the task's.
            let found = [on_host(json!({}), settings), on_host(settings.clone(), &greedy)];
            assert_eq!(found, [text; 2], "{version}, {settings}, {machine:?}");
        }
    }
}

#[test]
fn a_tied_head_matches_only_plain_greedy_under_tensor_parallel() {
    let mut tied = decoder("llama");
    tied["tie_word_embeddings"] = true.into();
    let why =
        |ranks, settings| reason(&tied, json!({}), &cpu_ranks(ranks), &task(&settings, false));
    assert!(why(2, json!({"do_sample": true})).contains("tied head"));
    assert_eq!([why(2, json!({})), why(3, json!({"do_sample": true}))], [""; 2]);
    let newer = task_for("3.8.0", &json!({"do_sample": true}), false);
    assert_eq!(reason(&tied, json!({}), &cpu_ranks(2), &newer), "");
}

#[test]
fn stop_strings_are_beyond_stock_only_where_it_fails_and_nothing_else_differs() {
    let (stops, none) = (json!({"stop_strings": ["a"]}), json!({}));
    let verdict = |config: &Value, version, own: &Value, asked| {
        let llm = open(config, own.clone(), &cpu_ranks(1));
        let task = task_for(version, asked, false);
        (llm.differs_from_stock(&task).is_some(), llm.beyond_stock(&task).is_some())
    };
    let llama = decoder("llama");
    assert_eq!(verdict(&llama, "3.5.0", &none, &stops), (true, true));
    assert_eq!(verdict(&llama, "3.8.0", &none, &stops), (false, false));
    assert_eq!(verdict(&llama, "3.8.0", &stops, &none), (true, true));
    let gemma = json!({"model_type": "gemma3", "text_config": decoder("gemma3_text")});
    assert_eq!(verdict(&gemma, "3.5.0", &none, &stops), (true, false));

    let rows = json!({"stop_strings": ["a"], "do_sample": true, "num_return_sequences": 2});
    assert_eq!(verdict(&llama, "3.8.0", &none, &rows), (false, false));
    assert_eq!(verdict(&decoder("mixtral"), "3.8.0", &none, &rows), (true, false));
}

#[test]
fn transformers_5_19_cannot_split_every_vision_models_tied_head() {
    let why = |model_type: &str, is_declared: bool, count, settings| {
        let mut text = decoder(&format!("{model_type}_text"));
        text["tie_word_embeddings"] = is_declared.into();
        let config = json!({
            "model_type": model_type, "text_config": text, "tie_word_embeddings": true,
            "image_token_id": 1,
        });
        reason(&config, json!({}), &cards(count), &task_for("3.8.0", &settings, false))
    };
    let sampled = || json!({"do_sample": true});
    assert!(why("qwen3_5", true, 2, json!({})).contains("vision model's tied head"));
    assert!(why("gemma3", true, 2, json!({})).contains("vision model's tied head"));
    assert!(why("qwen3_5_moe", false, 2, sampled()).contains("anything but plain greedy"));
    for (model_type, is_declared, count) in
        [("qwen3_5", true, 1), ("qwen3_5", false, 2), ("qwen3_5_moe", true, 2)]
    {
        assert_eq!(why(model_type, is_declared, count, sampled()), "", "{model_type}");
    }
}

#[test]
fn transformers_5_19_cannot_repeat_qwen3_5s_images() {
    let config = json!({"model_type": "qwen3_5", "text_config": decoder("qwen3_5_text"), "image_token_id": 1});
    let why = |version, beams: u32, has_image| {
        let task = task_for(version, &json!({"num_beams": beams}), has_image);
        reason(&config, json!({}), &cards(1), &task)
    };
    assert!(why("3.8.0", 2, true).contains("mixes up image patches"));
    assert_eq!([why("3.8.0", 1, true), why("3.8.0", 2, false), why("3.5.0", 2, true)], [""; 3]);
}

#[test]
fn gemmas_images_match_except_where_transformers_mishandles_them() {
    let why = |model_type: &str, version, count, images: usize, beams: u32| {
        let mut text = decoder(&format!("{model_type}_text"));
        (text["tie_word_embeddings"], text["hidden_size_per_layer_input"]) =
            (false.into(), 0.into());
        let config = json!({
            "model_type": model_type, "text_config": text, "tie_word_embeddings": false,
            "image_token_id": 1, "vision_config": {"image_size": 256},
        });
        let content = vec![json!({"type": "image", "base64": "AAAA"}); images];
        let task = json!({
            "version": version, "model": "a/b", "generation_config": {"num_beams": beams},
            "messages": [{"role": "user", "content": content}],
        });
        reason(&config, json!({}), &cards(count), &LlmTask::parse(&task.to_string()).unwrap())
    };
    for family in ["gemma3", "gemma4"] {
        assert!(why(family, "3.5.0", 1, 2, 2).contains("mixes up the images"));
        assert_eq!([why(family, "3.8.0", 1, 2, 2), why(family, "3.5.0", 1, 1, 2)], [""; 2]);
    }
    assert!(why("gemma4", "3.8.0", 2, 1, 1).contains("fails on Gemma 4's images"));
    assert_eq!(why("gemma3", "3.8.0", 2, 1, 1), "");
}

#[test]
fn typical_sampling_of_a_large_vocabulary_is_not_matched_on_the_host() {
    let why = |version, vocab: usize, count| {
        let mut llama = decoder("llama");
        llama["vocab_size"] = vocab.into();
        let typical = json!({"do_sample": true, "typical_p": 0.9});
        reason(&llama, json!({}), &cards(count), &task_for(version, &typical, false))
    };
    assert!(why("3.5.0", 49_152, 2).contains("typical_p"));
    let matched = [why("3.5.0", 32_000, 2), why("3.5.0", 49_152, 1), why("3.8.0", 49_152, 2)];
    assert_eq!(matched, [""; 3]);
}

#[test]
fn transformers_5_19_refuses_to_force_a_suppressed_token() {
    let why = |version, suppressed: u32| {
        let rules = json!({"forced_eos_token_id": 3, "suppress_tokens": [suppressed]});
        reason(&decoder("llama"), rules, &cards(1), &task_for(version, &json!({}), false))
    };
    assert!(why("3.8.0", 3).contains("forced and suppressed"));
    assert_eq!([why("3.8.0", 4), why("3.5.0", 3)], [""; 2]);
}

#[test]
fn a_familys_quirks_send_its_tasks_to_the_stock_worker() {
    let why = |config, count| reason(config, json!({}), &cards(count), &task(&json!({}), false));
    let (text, mut phi) = (decoder("gemma3_text"), decoder("phi3"));
    let nested = json!({"model_type": "gemma3", "text_config": text});
    assert!([1, 3].iter().all(|&count| why(&nested, count).contains("Gemma 3")));
    assert_eq!([why(&nested, 2), why(&text, 1)], [""; 2]);

    let plain = phi.clone();
    phi["auto_map"] = json!({"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"});
    assert!(why(&phi, 1).contains("own Python code") && why(&plain, 1).is_empty());
}

#[test]
fn settings_that_only_transformers_5_19_reads_differ_for_the_older_release() {
    for (model_type, key, value, is_ignored) in [
        ("gpt_oss", "swiglu_limit", json!(7.0), false),
        ("gpt_oss", "swiglu_limit", json!(5.0), true),
        ("gemma4_unified_text", "global_head_dim", json!(64), false),
        ("gemma4_unified_text", "per_layer_config", json!({"2": {"head_dim": 64}}), true),
    ] {
        let mut config = decoder(model_type);
        config[key] = value;
        let differs = ["3.5.0", "3.8.0"].map(|version| {
            let task = task_for(version, &json!({}), false);
            reason(&config, json!({}), &cards(1), &task).contains("5.14 ignores")
        });
        assert_eq!(differs, [is_ignored, false], "{config}");
    }
}
