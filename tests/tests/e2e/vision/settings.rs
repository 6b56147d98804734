//! What the processors of Gemma and Mistral 3 obey, and what they refuse by name.

use std::fs;

use crynux_launch::models::ModelConfig;
use crynux_launch::text::prompt::{Tokenizer, TokenizerMode};
use crynux_launch::text::vision_input::{DecodeMode, ImageFile, Processor};
use crynux_tests::Tiny;
use serde_json::{Value, json};

use super::inputs::jpeg_with_size;

/// How many image tokens `text` gets for an image of this size, once the image processor has these
/// settings.
fn image_tokens(name: &str, settings: Value, text: &str, size: [u16; 2]) -> Result<usize, String> {
    let model = Tiny::made_by("towers").copy_of(name);
    let path = |name| model.path().join(name);
    let read = |name| serde_json::from_slice::<Value>(&fs::read(path(name)).unwrap()).unwrap();
    let (mut file, mut saved) = (read("processor_config.json"), read("preprocessor_config.json"));
    saved.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    file["image_processor"] = saved;
    fs::write(path("processor_config.json"), file.to_string()).unwrap();

    let vision = ModelConfig::load(model.path()).unwrap().description.vision.unwrap();
    let tokenizer = Tokenizer::load(model.path(), TokenizerMode::TokenizerJson).unwrap();
    let image = ImageFile::open(jpeg_with_size(size[0], size[1]), DecodeMode::Stock).unwrap();
    let prompt = Processor::load(model.path(), &vision, &tokenizer)
        .and_then(|processor| processor.prompt(text, vec![image], 4096));
    let (prompt, images) = prompt.map_err(|error| error.to_string())?;
    Ok(vision.image_token_positions(&prompt, &images.unwrap().0.pictures).unwrap().len())
}

#[test]
fn gemma_4s_budget_of_tokens_is_its_processors() {
    let tokens =
        |budget| image_tokens("gemma4", json!({"max_soft_tokens": budget}), "<|image|>", [99, 99]);
    assert_eq!([70, 280, 1120].map(tokens), [Ok(8 * 8), Ok(16 * 16), Ok(33 * 33)]);
    assert!(tokens(100).unwrap_err().contains("max_soft_tokens must be"));
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (name, settings, text, words) in [
        ("gemma3", json!({"do_pan_and_scan": true}), "<image>", "do_pan_and_scan"),
        ("gemma3", json!({"size": {"height": 9, "width": 9}}), "<image>", "a width of 54"),
        ("gemma3", json!({}), "<image><soft>", "image tokens (82) do not match"),
        ("gemma4", json!({}), "<|image|><|audio|>", "audio input is not supported"),
        ("gemma4", json!({}), "<|image|><|video|>", "video input is not supported"),
        ("gemma4", json!({"pooling_kernel_size": 2}), "<|image|>", "pooling_kernel_size"),
        ("mistral3", json!({"do_center_crop": true}), "[IMG]", "do_center_crop"),
        ("mistral3", json!({}), "[IMG]", "limit on the aspect ratio is 80"),
    ] {
        let error = image_tokens(name, settings, text, [900, 9]).unwrap_err();
        assert!(error.contains(words), "{name}: {error}");
    }
}

#[test]
fn a_placeholder_in_a_prompt_without_images_stays_text() {
    for (name, text) in [("mistral3", "[IMG]a.png[/IMG] é[IMG]"), ("gemma3", "a<image><soft>")] {
        let model = Tiny::made_by("towers").model(name);
        let vision = ModelConfig::load(&model).unwrap().description.vision.unwrap();
        let tokenizer = Tokenizer::load(&model, TokenizerMode::TokenizerJson).unwrap();
        let prompt =
            Processor::load(&model, &vision, &tokenizer).unwrap().text_prompt(text).unwrap();
        assert!(!prompt.contains(&vision.image_token));
        assert_eq!(tokenizer.decode(&prompt).unwrap(), text);
    }
}
