//! The jobs that a user's own message makes.

use std::fs;

use crynux_protocol::job::Job;
use crynux_protocol::weights::Weights;
use serde_json::{Value, json};

use super::*;
use crate::devices::{Platform, Slot};
use crate::text::prompt::fixtures::{self, BOS, EOS};

/// `generation_config` is the text of that file.
fn job(template: Value, generation_config: impl ToString) -> Result<Job, PrepareError> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("generation_config.json"), generation_config.to_string()).unwrap();
    let config = json!({
        "model_type": "llama", "hidden_size": 128, "intermediate_size": 256,
        "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 512,
        "max_position_embeddings": 512,
    });
    let config = ModelConfig::from_json(config.as_object().unwrap()).unwrap();
    let slot = Slot::cpu("CPU".into(), 1, 1 << 36);
    let machine = Machine::new(vec![slot], Platform::Linux);
    let (path, files) = (folder.path().into(), FileSet::of_settings(Vec::new));
    let (dtype, options) = (Some(DType::Float32), PlanOptions::default());
    let mut llm =
        Llm::new(path, files, config, Weights::Random, dtype, &machine, &options).unwrap();
    let tokenizer = fixtures::byte_level(json!({"chat_template": template}));
    llm.preprocessor = Preprocessor::of(tokenizer, GenerationDefaults::load(folder.path())?);
    Ok(llm
        .prepare_message(Conversation::default(), "hi", Vec::new(), &SamplingParams::default())?
        .job)
}

#[test]
fn a_message_gets_one_bos_with_or_without_a_template() {
    for template in [json!("{{ bos_token }}{{ messages[0].content }}"), Value::Null] {
        assert_eq!(job(template, json!({})).unwrap().prompt, [BOS, 104, 105]);
    }
}

#[test]
fn settings_that_only_choose_how_transformers_computes_are_ignored() {
    let plain = job(Value::Null, json!({})).unwrap();
    for config in [json!({"use_cache": false}), json!({"cache_implementation": "static"})] {
        assert_eq!(job(Value::Null, config).unwrap(), plain);
    }
    let refused = job(Value::Null, json!({"guidance_scale": 2})).unwrap_err();
    assert!(refused.to_string().contains("guidance_scale"));
}

#[test]
fn a_config_with_a_byte_order_mark_counts_and_the_tokenizers_eos_is_added() {
    let job = job(Value::Null, "\u{feff}{\"eos_token_id\": 7}").unwrap();
    assert_eq!(job.eos_tokens, [7, EOS]);
}
