//! Our own `node --unverified` stands in for the stock worker. From another folder it finds other
//! weights under the model's name, and so gives different results.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crynux_tests::{Launch, Tiny, chat_task, launcher, windows_text};
use serde_json::{Value, json};
use tempfile::TempDir;

struct Bench(TempDir);

impl Bench {
    fn new(model: &str) -> Self {
        let bench = Self(tempfile::tempdir().unwrap());
        fs::create_dir(bench.path("other")).unwrap();
        symlink(Tiny::get().model(model), bench.path("model")).unwrap();
        symlink(Tiny::get().model("qwen3"), bench.path("other/model")).unwrap();
        bench
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `before` is shell text that runs ahead of the stand-in.
    fn verify(&self, ranks: usize, before: &str) -> Launch {
        let options = format!("--unverified --device cpu --threads 1 --ranks {ranks}");
        let delegate = format!("{before} exec '{}' node {options}", launcher().display());
        let launch = Launch::of("env").option("--chdir", self.0.path()).arg(launcher());
        let launch = launch.args(["verify", "--model", "model", "--records", "records"]);
        launch.on_cpu(ranks).option("--delegate", delegate)
    }

    fn task(&self, name: &str, settings: Value) -> PathBuf {
        let task = chat_task("some/other-model", "Hello", settings);
        fs::write(self.path(name), windows_text(&format!("{task:#}"))).unwrap();
        self.path(name)
    }

    fn passes(&self) -> Vec<Value> {
        let records: Value =
            serde_json::from_slice(&fs::read(self.path("records")).unwrap()).unwrap();
        records["passes"].as_array().unwrap().clone()
    }
}

fn names_with<'a>(report: &'a Value, verdict: &str) -> Vec<&'a str> {
    let tasks = report["comparisons"][0]["tasks"].as_array().unwrap().iter();
    tasks.filter(|task| task["verdict"] == verdict).map(|it| it["name"].as_str().unwrap()).collect()
}

#[test]
fn the_built_in_tasks_cover_every_way_to_choose_tokens() {
    let bench = Bench::new("llama");
    let report = bench.verify(1, "").json();
    assert_eq!(report["passed"], true);
    let [pass] = &bench.passes()[..] else { panic!("{report:#}") };
    assert_eq!(pass["conditions"], report["comparisons"][0]["conditions"]);
    assert!(pass["conditions"]["libtorch"].as_str().unwrap().starts_with("2."), "{pass}");
    for feature in [
        "greedy",
        "sampling",
        "beams",
        "sampled beams",
        "several sequences",
        "min_p",
        "long answer",
    ] {
        assert!(pass["features"].as_array().unwrap().contains(&feature.into()), "{report:#}");
    }
}

#[test]
fn a_difference_fails_and_withdraws_the_earlier_pass() {
    let bench = Bench::new("llama");
    let task = bench.task("task.json", json!({"max_new_tokens": 12, "do_sample": false}));
    let table = bench.verify(1, "").arg(&task).succeeds();
    assert!(table.contains("  same\n") && table.contains("may now run: greedy."), "{table}");
    assert_eq!(bench.passes().len(), 1);

    let failed = bench.verify(1, "cd other;").arg(&task).finish();
    assert_eq!(failed.status.code(), Some(1));
    assert!(failed.stdout.contains("DIFFERENT: from byte"), "{}", failed.stdout);
    assert!(failed.stdout.contains("The earlier pass is withdrawn"), "{}", failed.stdout);
    assert!(bench.passes().is_empty());

    bench.verify(1, "").arg(&task).fails_with(&["different results were seen"]);
    assert!(bench.passes().is_empty());
}

#[test]
fn a_pass_covers_each_template_argument_and_never_for_a_tasks_own_template() {
    let bench = Bench::new("llama");
    let tasks = [("tone", "dry"), ("chat_template", "Hi")].map(|(name, value)| {
        let mut task = chat_task("a/b", "Hello", json!({"max_new_tokens": 2}));
        task["template_args"] = json!({name: value});
        fs::write(bench.path(name), task.to_string()).unwrap();
        bench.path(name)
    });
    let report = bench.verify(1, "").args(&tasks).json();
    assert_eq!(names_with(&report, "skipped").len(), 1, "{report:#}");
    assert_eq!(bench.passes()[0]["features"], json!(["greedy", "template_args.tone"]));
}

#[test]
fn a_task_that_only_we_can_run_fails() {
    let bench = Bench::new("llama");
    let task = bench.task("task.json", json!({"max_new_tokens": 2}));
    let failed = bench.verify(1, "cd /;").arg(task).finish();
    assert_eq!(failed.status.code(), Some(1));
    assert!(failed.stdout.contains("FAILED: the stock worker said Task"), "{}", failed.stdout);
    assert!(bench.passes().is_empty());
}

#[test]
fn both_sides_get_the_nodes_executor_and_what_is_known_to_differ_is_left_out() {
    let bench = Bench::new("llama-tied");
    let greedy = bench.task("greedy", json!({"max_new_tokens": 4, "do_sample": false}));
    let sampled = bench.task("sampled", json!({"max_new_tokens": 4, "do_sample": true}));
    let tell = r#"echo "$GPT_EXECUTOR,$GPT_TP_FALLBACK" >told;"#;
    let told = || fs::read_to_string(bench.path("told")).unwrap();
    let verify = || bench.verify(2, tell).env("GPT_TP_FALLBACK", "reduce_gpus");

    let report = verify().env("GPT_EXECUTOR", "tensor_parallel").args([&greedy, &sampled]).json();
    assert_eq!(told(), "tensor_parallel,reduce_gpus\n");
    assert_eq!(names_with(&report, "skipped"), [sampled.to_str().unwrap()]);
    assert_eq!(bench.passes()[0]["features"], json!(["greedy"]));
    assert_eq!(bench.passes()[0]["conditions"]["mode"], "reference tensor parallel on 2");

    let report = verify().env("GPT_EXECUTOR", "classic").args([&greedy, &sampled]).json();
    assert_eq!(told(), ",\n");
    assert_eq!(names_with(&report, "same").len(), 2);
    assert_eq!(bench.passes()[1]["conditions"]["mode"], "reference device map");
}

#[test]
fn a_run_that_compares_nothing_is_no_pass() {
    let bench = Bench::new("llama");
    let task = bench.task("task.json", json!({"stop_strings": ["a"]}));
    let failed = bench.verify(1, "").arg(task).finish();
    assert!(
        !failed.status.success() && failed.stderr.contains("nothing was compared"),
        "{failed:?}"
    );
    assert!(bench.passes().is_empty());
}

#[test]
fn bad_input_gets_one_error() {
    let bench = Bench::new("llama");
    bench.verify(1, "exit 7;").fails_with(&["delegate", "7"]);
    bench.verify(1, "").arg("absent.json").fails_with(&["absent.json"]);
    bench.verify(1, "").option("--numerics", "invariant").fails_with(&["invariant"]);
    fs::write(bench.path("records"), "{").unwrap();
    bench.verify(1, "").fails_with(&["records", "damaged"]);
    assert_eq!(fs::read(bench.path("records")).unwrap(), b"{");
}
