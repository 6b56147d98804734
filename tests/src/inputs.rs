//! What tests feed the launcher: real models, recorded cases and task files.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use serde_json::{Value, json};

use crate::Launch;
use crate::binaries::workspace;

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const DISTILGPT2: &str = "distilbert/distilgpt2";

/// Has the launcher bring a hub model into the cache, once for all the tests that use it.
pub fn fetch(model: &'static str) {
    static FETCHED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut fetched = FETCHED.lock().unwrap_or_else(PoisonError::into_inner);
    if !fetched.contains(model) {
        let launch = Launch::run_on_cpu(1).option("--model", model).option("--prompt", "Hi");
        launch.option("--max-new-tokens", "1").option("--dtype", "float32").succeeds();
        fetched.insert(model);
    }
}

/// A folder of recorded data beside the checkout, for a test that is marked as needing it.
pub fn shared(name: &str) -> PathBuf {
    let folder = workspace().join("../shared").join(name);
    assert!(folder.is_dir(), "{} is missing", folder.display());
    folder
}

/// A float32 task of one user message.
pub fn chat_task(model: &str, prompt: &str, generation_config: Value) -> Value {
    json!({
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "generation_config": generation_config,
        "dtype": "float32",
    })
}

/// The text as Notepad saves it: with a byte order mark and CRLF.
pub fn windows_text(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}
