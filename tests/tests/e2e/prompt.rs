//! `run --prompt` streams the text that the same task would hold.

use crynux_tests::{Launch, SMOLLM2, Tiny, chat_task, fetch};
use serde_json::{Value, json};

/// Returns the text.
fn assert_streams_the_task_text(model: &str, prompt: &str, tokens: usize) -> String {
    let task = chat_task(model, prompt, json!({"max_new_tokens": tokens}));
    let result = Launch::run_on_cpu(1).option("--task", "-").stdin(task.to_string()).succeeds();
    let result: Value = serde_json::from_str(&result).unwrap();
    let text = result["choices"][0]["message"]["content"].as_str().unwrap();

    let launch = Launch::run_on_cpu(1).option("--model", model).option("--prompt", prompt);
    let launch = launch.option("--dtype", "float32").option("--max-new-tokens", tokens.to_string());
    // A result is stripped as Python does it, which takes the four separator controls too.
    let is_space = |c: char| c.is_whitespace() || ('\x1c'..='\x1f').contains(&c);
    assert_eq!(launch.succeeds().trim_matches(is_space), text);
    text.to_owned()
}

#[test]
fn a_real_model_answers() {
    fetch(SMOLLM2);
    let text = assert_streams_the_task_text(SMOLLM2, "What is the capital of France?", 12);
    assert!(text.contains("Paris"), "{text}");
}

#[test]
fn characters_of_several_tokens_stay_whole() {
    // The tiny models write random bytes, some of which join into characters.
    let model = Tiny::get().model("llama");
    let text = assert_streams_the_task_text(model.to_str().unwrap(), "Name a river.", 200);
    assert!(text.chars().any(|c| !c.is_ascii() && c != char::REPLACEMENT_CHARACTER), "{text}");
}
