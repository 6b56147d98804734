//! A folder with a minimal model, a scripted stand-in rank and, if wanted, fake cards.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use crynux_tests::injection::{CARDS_FILE, Injection, JOURNAL_FILE, SCRIPT_FILE};
use crynux_tests::{
    Finished, Launch, Mode, build_library, chat_task, f32_safetensors, holds_within,
};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const MODES: [Mode; 2] = [Mode::TensorParallel, Mode::DeviceMap];
const STAND_IN: &str = env!("CARGO_BIN_EXE_stand-in-rank");
/// For tests that wait out a hang. A stand-in's step takes microseconds, even on a busy machine.
pub const SHORT_TIMEOUT: &str = "1.5";
const VOCAB: usize = 60;
const WIDTH: usize = 48;
const LAYERS: usize = 3;

/// Its sizes divide by two ranks and by three.
pub fn config() -> Value {
    json!({
        "model_type": "llama", "vocab_size": VOCAB, "hidden_size": WIDTH,
        "intermediate_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 6,
        "max_position_embeddings": 1 << 16, "tie_word_embeddings": true, "dtype": "float32",
    })
}

/// The stub NVML's script, for cards `GPU-a`, `GPU-b` and so on, each as its state and free MiB.
pub fn cards(cards: &[(&str, u32)]) -> String {
    let line = |(&(state, free), id)| format!("card GPU-{id} {state} 24000 {free} NVIDIA Fake\n");
    cards.iter().zip('a'..).map(line).collect()
}

pub struct Rig(TempDir);

impl Rig {
    pub fn new(injections: &[Injection]) -> Self {
        let rig = Self(tempfile::tempdir().unwrap());
        std::os::unix::fs::symlink(STAND_IN, rig.path("rank")).unwrap();
        rig.write(SCRIPT_FILE, serde_json::to_string(injections).unwrap());
        rig.write("config.json", config().to_string());
        rig.write("model.safetensors", zero_weights());
        // The word `w7` is token 7.
        let vocab: Value = (0..VOCAB).map(|token| (format!("w{token}"), token)).collect();
        let words = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "w0"});
        let tokenizer = json!({"model": words, "pre_tokenizer": {"type": "Whitespace"}});
        rig.write("tokenizer.json", tokenizer.to_string());
        rig
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// `run` on three stand-ins, with no input yet.
    pub fn on_cpu(&self, mode: Mode) -> Launch {
        self.with_stand_ins(Launch::run_on_cpu(3), mode)
    }

    /// The same on three fake cards.
    pub fn on_cards(&self, mode: Mode) -> Launch {
        self.command_on_cards("run", mode)
    }

    pub fn command_on_cards(&self, command: &str, mode: Mode) -> Launch {
        self.with_stand_ins(self.on_cards_as(command), mode)
    }

    /// A command that sees three fake cards, with no options yet.
    pub fn on_cards_as(&self, command: &str) -> Launch {
        build_library("nvml_stub.c", &self.path("libnvidia-ml.so.1"));
        self.write(CARDS_FILE, cards(&[("ok", 24_000); 3]) + "driver 580.95.05 13000\n");
        let launch = Launch::new(command).env("LD_LIBRARY_PATH", self.0.path());
        launch.env("NVML_STUB_SCRIPT", self.path(CARDS_FILE))
    }

    pub fn with_stand_ins(&self, launch: Launch, mode: Mode) -> Launch {
        let launch = launch.option("--rank-program", self.path("rank"));
        launch.option("--mode", mode.key().replace('_', "-")).option("--context", "64")
    }

    pub fn with_model(&self, launch: Launch) -> Launch {
        launch.option("--model", self.0.path())
    }

    /// Has `run` stream twelve tokens, under `reference` unless the launch has `--numerics`.
    pub fn streaming(&self, launch: Launch) -> Launch {
        let launch = launch.env("CRYNUX_LAUNCH_NUMERICS", "reference");
        let launch = self.with_model(launch).option("--prompt", "w4 w5");
        launch.option("--max-new-tokens", "12").option("--report", self.path("report"))
    }

    pub fn stream(&self, launch: Launch) -> Finished {
        self.streaming(launch).finish()
    }

    /// Runs a task for each prompt, all at once. Returns the choices of those that succeed too.
    pub fn run_tasks(&self, mut launch: Launch, prompts: &[&str]) -> (Finished, Vec<Value>) {
        for (index, prompt) in prompts.iter().enumerate() {
            let model = self.0.path().to_str().unwrap();
            let name = format!("task-{index}.json");
            self.write(&name, chat_task(model, prompt, json!({"max_new_tokens": 12})).to_string());
            launch = launch.option("--task", self.path(&name));
        }
        let finished = launch.finish();
        let choices = |line| serde_json::from_str::<Value>(line).unwrap()["choices"].take();
        let results = finished.stdout.lines().map(choices).collect();
        (finished, results)
    }

    pub fn report(&self) -> Value {
        serde_json::from_slice(&fs::read(self.path("report")).unwrap()).unwrap()
    }

    /// What each slot's stand-ins have noted.
    pub fn journal(&self) -> [Vec<String>; 3] {
        let journal = fs::read_to_string(self.path(JOURNAL_FILE)).unwrap_or_default();
        ["0 ", "1 ", "2 "].map(|slot| {
            journal.lines().filter_map(|line| line.strip_prefix(slot)).map(String::from).collect()
        })
    }

    /// How often each slot has noted this.
    pub fn count(&self, event: &str) -> [usize; 3] {
        self.journal().map(|events| events.iter().filter(|noted| *noted == event).count())
    }
}

/// A safetensors file. No stand-in reads it, but the launcher checks its header.
fn zero_weights() -> Vec<u8> {
    let mut shapes =
        vec![("embed_tokens".into(), vec![VOCAB, WIDTH]), ("norm".into(), vec![WIDTH])];
    for layer in 0..LAYERS {
        let norms = ["input", "post_attention"].map(|norm| (format!("{norm}_layernorm"), 1));
        let attention = ["q", "k", "v", "o"].map(|name| (format!("self_attn.{name}_proj"), 2));
        let mlp = ["gate", "up", "down"].map(|name| (format!("mlp.{name}_proj"), 2));
        for (module, dimensions) in norms.into_iter().chain(attention).chain(mlp) {
            shapes.push((format!("layers.{layer}.{module}"), vec![WIDTH; dimensions]));
        }
    }
    let tensors =
        shapes.into_iter().map(|(module, shape)| (format!("model.{module}.weight"), shape));
    f32_safetensors(tensors, |_, _| 0.0)
}

/// The stream is that of a run with no fault, and the log says each of these things.
#[track_caller]
pub fn assert_recovered(finished: &Finished, words: &[&str]) {
    static QUIET: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        let rig = Rig::new(&[]);
        rig.stream(rig.on_cpu(Mode::DeviceMap)).stdout
    });
    assert!(finished.status.success(), "{}", finished.stderr);
    assert_eq!(QUIET.split_whitespace().count(), 12);
    assert_eq!(finished.stdout, *QUIET);
    for word in words {
        assert!(finished.stderr.contains(word), "no {word:?} in:\n{}", finished.stderr);
    }
}

/// The exit code, and one error that says each of these things.
#[track_caller]
pub fn assert_exit(finished: &Finished, code: i32, words: &[&str]) {
    let Finished { status, stderr, .. } = finished;
    let errors: Vec<_> = stderr.lines().filter(|line| line.starts_with("error: ")).collect();
    assert_eq!((status.code(), errors.len()), (Some(code), 1), "{stderr}");
    for word in words {
        assert!(errors[0].contains(word), "no {word:?} in {}", errors[0]);
    }
}

/// The limit only turns a hang into a failure.
#[track_caller]
pub fn wait_until(condition: impl FnMut() -> bool) {
    let (limit, interval) = (Duration::from_secs(60), Duration::from_millis(10));
    assert!(holds_within(limit, interval, condition), "it never happened");
}
