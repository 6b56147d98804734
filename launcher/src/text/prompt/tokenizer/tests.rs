//! Tests of tokenizer classes, special tokens and damaged files.

use std::path::Path;

use crynux_protocol::plan::Transformers::{V5_14, V5_19};
use serde_json::{Value, json};

use super::class::TokenizerClass;
use super::fixtures::{self, BOS, EOS, SPACED_A, byte_level_file, bytes};
use super::*;

fn plain(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.encode(text).unwrap().plain
}

#[test]
fn the_model_type_can_overrule_the_declared_class() {
    let choose_in = |transformers, folder: &str, model_type: &str, declared: Value| {
        let [model, config] =
            [json!({"model_type": model_type}), json!({"tokenizer_class": declared})];
        TokenizerClass::choose(
            Path::new(folder),
            model.as_object().unwrap(),
            config.as_object().unwrap(),
            transformers,
        )
        .ok()
    };
    let choose = |folder, model_type, declared| choose_in(V5_14, folder, model_type, declared);
    let llama = || json!("LlamaTokenizerFast");
    assert_eq!(choose("m", "llama", llama()), Some(TokenizerClass::Llama));
    assert_eq!(choose("m", "mistral", llama()), Some(TokenizerClass::AsSaved));
    assert_eq!(choose("m", "qwen2", llama()), Some(TokenizerClass::Qwen2));
    for (model_type, declared, class) in [
        ("mistral3", llama(), TokenizerClass::AsSaved),
        ("glm4_moe", json!("Qwen2Tokenizer"), TokenizerClass::AsSaved),
        ("gpt_oss", json!("PreTrainedTokenizerFast"), TokenizerClass::AsSaved),
        ("gemma4", json!("GemmaTokenizer"), TokenizerClass::Gemma),
        ("gemma4", Value::Null, TokenizerClass::AsSaved),
        ("qwen3_next", Value::Null, TokenizerClass::Qwen2),
        ("qwen3_vl_moe", Value::Null, TokenizerClass::Qwen2),
    ] {
        assert_eq!(choose_in(V5_19, "m", model_type, declared), Some(class), "{model_type}");
    }
    assert_eq!(
        choose("m", "qwen3", json!("PreTrainedTokenizerFast")),
        Some(TokenizerClass::AsSaved)
    );
    assert_eq!(choose("m", "gpt2", Value::Null), Some(TokenizerClass::Gpt2));
    assert_eq!(choose("m", "llama", json!("CodeLlamaTokenizer")), None);
    let distilled = "models--deepseek-ai--DeepSeek-R1-Distill-Qwen-7B/snapshots/0";
    assert_eq!(choose(distilled, "qwen2", llama()), Some(TokenizerClass::AsSaved));

    assert_eq!(choose_in(V5_19, distilled, "qwen2", llama()), Some(TokenizerClass::Qwen2));
    let qwen3_5 = |transformers| choose_in(transformers, "m", "qwen3_5", json!("Qwen2Tokenizer"));
    assert_eq!(
        [V5_14, V5_19].map(qwen3_5),
        [TokenizerClass::Qwen2, TokenizerClass::Qwen35].map(Some)
    );
}

#[test]
fn each_class_splits_text_in_its_own_way() {
    let gpt2 = fixtures::byte_level(json!({}));
    let qwen2 = fixtures::byte_level(json!({"tokenizer_class": "Qwen2Tokenizer"}));
    assert_eq!(plain(&gpt2, "12e\u{301}"), [vec![261], bytes("e\u{301}")].concat());
    assert_eq!(plain(&qwen2, "12e\u{301}"), bytes("12é"));
    let gemma = fixtures::sentencepiece(json!({"tokenizer_class": "GemmaTokenizer"}));
    assert_eq!(plain(&gemma, "a aé"), [260, SPACED_A, 0xc3, 0xa9]);
    assert_eq!(
        (gemma.decode(&[SPACED_A]).unwrap().as_str(), gemma.decoder_kind()),
        (" a", DecoderKind::SentencePiece)
    );
    assert_eq!(plain(&fixtures::sentencepiece(json!({})), "a</s>a"), [SPACED_A, EOS, 260]);
    assert_eq!(
        plain(&fixtures::sentencepiece(json!({"legacy": true})), "a</s>a"),
        [SPACED_A, EOS, SPACED_A]
    );
}

#[test]
fn mistral_s_regex_is_corrected_only_in_files_of_earlier_versions() {
    let mut file = byte_level_file();
    file["pre_tokenizer"] = stages::words_as_bytes(r"\d+", false);
    let vocab = file["model"]["vocab"].as_object_mut().unwrap();
    vocab.extend((vocab.len()..=100_000).map(|id| (format!("word{id}"), id.into())));
    for (version, tokens) in [("5.0.0.dev0", bytes("12")), ("5.0.0", vec![261])] {
        let tokenizer = fixtures::load(&[
            ("tokenizer.json", file.clone()),
            ("tokenizer_config.json", json!({"fix_mistral_regex": true})),
            ("config.json", json!({"model_type": "mistral3", "transformers_version": version})),
        ]);
        assert_eq!(plain(&tokenizer, "12"), tokens);
    }
}

#[test]
fn gemma_4_s_gguf_vocabulary_merges_in_the_order_of_its_list() {
    use crate::models::gguf::{TokenKind, TokenizerModel, Vocabulary};
    let pieces = ["▁", "a", "b", "▁a", "ab", "<0x21>"];
    let vocabulary = Vocabulary {
        model: TokenizerModel::ListedPieces { merges: vec!["a b".into(), "▁ a".into()] },
        tokens: pieces.map(|piece| (piece.into(), TokenKind::Normal)).into(),
        named: Default::default(),
        adds_bos: true,
        templates: Default::default(),
        generation_config: Default::default(),
    };
    let tokenizer = Tokenizer::of_gguf(&vocabulary, Path::new("a.gguf")).unwrap();
    assert_eq!(plain(&tokenizer, "a ab a!"), [1, 0, 4, 3, 5]);
    assert_eq!(tokenizer.decode(&[3, 5]).unwrap(), " a!");
}

#[test]
fn the_saved_post_processor_overrides_add_bos_token() {
    let encoded = fixtures::byte_level(json!({"add_bos_token": false})).encode("xyz").unwrap();
    assert_eq!(encoded.with_special, [vec![BOS], bytes("xyz")].concat());
}

#[test]
fn the_configuration_adds_tokens_and_makes_the_named_ones_special() {
    let listed = json!({"263": {"content": "<b>", "lstrip": true}, "262": {"content": "<a>"}});
    let tokenizer =
        fixtures::byte_level(json!({"added_tokens_decoder": listed, "eos_token": "<a>"}));
    assert_eq!(plain(&tokenizer, "<a> <b><|endoftext|>"), [262, 263, 264]);
    assert_eq!(tokenizer.eos_token(), Some(262));
    assert_eq!(tokenizer.decode(&[262, 263, 264, 999]).unwrap(), "<b>");
}

#[test]
fn the_special_tokens_map_counts_only_without_listed_tokens() {
    let eos = |config: Value| {
        let map = json!({"eos_token": {"content": "</s>"}});
        let files = [
            ("tokenizer.json", byte_level_file()),
            ("tokenizer_config.json", config),
            ("special_tokens_map.json", map),
        ];
        fixtures::load(&files).eos_token()
    };
    assert_eq!(eos(json!({"eos_token": "<s>"})), Some(EOS));
    assert_eq!(eos(json!({"eos_token": "<s>", "added_tokens_decoder": {}})), Some(BOS));
}

#[test]
fn spaces_are_cleaned_up_except_for_bpe() {
    assert_eq!(fixtures::word_level().decode(&[1, 2, 1, 4, 1, 3]).unwrap(), "it's it'it.");
    assert_eq!(fixtures::byte_level(json!({})).decode(&bytes("it .")).unwrap(), "it .");
}

#[test]
fn a_damaged_file_is_named() {
    let error = |files: &[(&str, Value)]| {
        Tokenizer::load(
            fixtures::folder(files).path(),
            super::TokenizerMode::AutoTokenizer(Default::default()),
        )
        .err()
        .unwrap()
        .to_string()
    };
    assert!(error(&[]).contains("tokenizer.json is missing"));
    assert!(error(&[("tokenizer.json", json!("{\"model\": {"))]).contains("tokenizer.json: EOF"));
    assert!(
        error(&[("tokenizer.json", json!("version https://git-lfs.github.com"))])
            .contains("git lfs pull")
    );
    assert!(error(&[("tokenizer_config.json", json!([]))]).contains("tokenizer_config.json"));
}

#[test]
fn only_a_text_that_is_certainly_past_the_context_is_rejected_early() {
    use super::TokenizerError::TooLong;
    // Each pair is one token, and a chunk may end inside one.
    let (text, tokens) = (format!("é{}", " a".repeat(100_000)), 100_002);
    let encode = |context| fixtures::byte_level(json!({})).with_context(context).encode(&text);
    assert!(matches!(encode(1000), Err(TooLong(1000))));
    assert_eq!(encode(tokens - 2).unwrap().plain.len(), tokens);
}
