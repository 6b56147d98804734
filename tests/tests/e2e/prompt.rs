//! `run --prompt` streams the text that the same task would hold, under the same numerics.

use std::fs;
use std::path::Path;

use crynux_tests::{Launch, SMOLLM2, Served, Tiny, chat_task, fetch};
use serde_json::{Value, json};

/// Returns the text.
fn assert_streams_the_task_text(model: &str, prompt: &str, tokens: usize) -> String {
    let task = chat_task(model, prompt, json!({"max_new_tokens": tokens}));
    let result = Launch::run_on_cpu(1).option("--task", "-").stdin(task.to_string()).succeeds();
    let result: Value = serde_json::from_str(&result).unwrap();
    let text = result["choices"][0]["message"]["content"].as_str().unwrap();

    let launch = Launch::run_on_cpu(1).option("--model", model).option("--prompt", prompt);
    let launch = launch.option("--dtype", "float32").option("--max-new-tokens", tokens.to_string());
    let launch = launch.option("--numerics", "reference");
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

fn edit(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut json = serde_json::from_slice(&fs::read(path).unwrap_or("{}".into())).unwrap();
    change(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

/// What `run --prompt`, a chat and a Crynux task give.
fn answers(model: &Path) -> [String; 3] {
    const PROMPT: &str = "Name a long river.";
    let launch = Launch::run_on_cpu(1).option("--model", model).option("--prompt", PROMPT);
    let launch = launch.option("--numerics", "reference");
    let printed = launch.args(["--max-new-tokens", "40", "--dtype", "float32"]).succeeds();
    let launch =
        Launch::new("serve").on_cpu(1).args(["--numerics", "reference", "--dtype", "float32"]);
    let served = Served::start(launch.option("--model", model));
    let task = chat_task(model.to_str().unwrap(), PROMPT, json!({"max_new_tokens": 40}));
    let chat = json!({"messages": task["messages"], "max_tokens": 40, "temperature": 0});
    let content = |path, request| {
        let answer = served.post(path, request).json();
        answer["choices"][0]["message"]["content"].as_str().unwrap().trim().to_owned()
    };
    [printed.trim().into(), content("/v1/chat/completions", &chat), content("/v1/tasks", &task)]
}

#[test]
fn only_a_crynux_task_believes_a_wrong_tokenizer_class() {
    let model = Tiny::get().copy_of("llama");
    let [right, ..] = answers(model.path());
    edit(&model.path().join("tokenizer_config.json"), |config| {
        config["tokenizer_class"] = "LlamaTokenizerFast".into();
    });
    let [printed, chat, task] = answers(model.path());
    assert_eq!([&printed, &chat], [&right; 2]);
    assert_ne!(task, right);
}

#[test]
fn only_a_crynux_task_runs_past_the_tokenizers_end_token() {
    let model = Tiny::get().copy_of("llama");
    let [whole, ..] = answers(model.path());
    // A word of the answer becomes the end token, which the generation config does not list.
    let word = whole.split(' ').skip(1).find(|word| word.starts_with('w')).unwrap();
    let word: String = word.chars().take_while(char::is_ascii_alphanumeric).take(4).collect();
    edit(&model.path().join("tokenizer_config.json"), |config| {
        config["eos_token"] = format!("Ġ{word}").into();
    });
    let [printed, chat, task] = answers(model.path());
    assert_eq!([&*printed, &chat], [whole.split(&format!(" {word}")).next().unwrap().trim(); 2]);
    assert!(task.len() > printed.len(), "{task:?}");
}

/// The run's report, without its times, and its log.
fn report(launch: Launch) -> (Value, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let run = launch.option("--report", file.path()).arg("--digest").finish();
    assert!(run.status.success(), "{}", run.stderr);
    let report: Value = serde_json::from_slice(&fs::read(file.path()).unwrap()).unwrap();
    (json!({"numerics": report["numerics"], "digest": report["logits_sha256"]}), run.stderr)
}

fn prompt(model: &Path, ranks: usize) -> Launch {
    let launch = Launch::run_on_cpu(ranks).option("--model", model);
    launch.args(["--prompt", "Name a river.", "--max-new-tokens", "8"])
}

#[test]
fn a_prompt_defaults_to_invariant_and_a_task_to_reference() {
    let model = Tiny::get().model("llama");
    let (alone, _) = report(prompt(&model, 1));
    assert_eq!(alone["numerics"], "invariant");
    assert_eq!(report(prompt(&model, 3)).0, alone);
    let (chosen, _) = report(prompt(&model, 1).env("CRYNUX_LAUNCH_NUMERICS", "reference"));
    assert_eq!(chosen["numerics"], "reference");

    let task = chat_task(model.to_str().unwrap(), "Name a river.", json!({"max_new_tokens": 8}));
    let (task, _) = report(Launch::run_on_cpu(1).option("--task", "-").stdin(task.to_string()));
    assert_eq!(task["numerics"], "reference");
}

#[test]
fn a_models_own_beams_are_searched_only_under_reference() {
    let model = Tiny::get().copy_of("llama");
    let both = || {
        let reference = prompt(model.path(), 1).option("--numerics", "reference");
        (report(prompt(model.path(), 1)), report(reference))
    };
    let (plain, plain_reference) = both();
    edit(&model.path().join("generation_config.json"), |config| config["num_beams"] = 3.into());
    let (invariant, reference) = both();
    assert_eq!(invariant.0, plain.0);
    assert_ne!(reference.0, plain_reference.0);
    let warns = |(_, log): (Value, String)| log.contains("beams, which only --numerics reference");
    assert_eq!([plain, invariant, reference].map(warns), [false, true, false]);
}

#[test]
fn a_dash_reads_the_prompt_from_stdin() {
    let run = |prompt: &str, stdin: &str| {
        let launch = Launch::run_on_cpu(1).option("--model", Tiny::get().model("llama"));
        launch.option("--max-new-tokens", "16").option("--prompt", prompt).stdin(stdin)
    };
    let expected = run("Name a\nriver.", "unread").succeeds();
    for stdin in ["Name a\nriver.", "Name a\nriver.\n", "\u{feff}Name a\nriver.\r\n"] {
        assert_eq!(run("-", stdin).succeeds(), expected, "{stdin:?}");
    }
    run("-", "\n").fails_with(&["--prompt -", "empty"]);
    run("-", "").stdin(b"caf\xe9").fails_with(&["stdin", "UTF-8"]);
    run("-", "Hi").option("--image", "-").fails_with(&["only once", "--prompt -", "--image -"]);
}
