//! A node's folders, its relay and its way of starting a worker.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crynux_tests::stand_in_node::{Node, Worker};
use crynux_tests::{
    DISTILGPT2, Launch, Process, Running, Tiny, chat_task, fetch, launcher, write_program,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::web::Web;

pub const INVALID: &str = "Task args invalid";
pub const NOT_DOWNLOADED: &str = "Task model not downloaded";
pub const EXECUTION: &str = "Task execution error";

/// Where the real cache has DistilGPT2.
pub static SNAPSHOT: LazyLock<PathBuf> = LazyLock::new(|| fetch(DISTILGPT2));

/// What `run` makes of [`short_task`].
pub static SHORT_RESULT: LazyLock<String> = LazyLock::new(|| {
    fetch(DISTILGPT2);
    Launch::run_on_cpu(1).option("--task", "-").stdin(short_task()).succeeds().trim_end().into()
});

pub fn task(generation_config: Value) -> String {
    chat_task(DISTILGPT2, "The lighthouse keeper", generation_config).to_string()
}

pub fn short_task() -> String {
    task(json!({"max_new_tokens": 4}))
}

pub struct Rig {
    pub node: Node,
    pub relay: Web,
    folder: TempDir,
}

impl Rig {
    pub fn new() -> Self {
        Self { node: Node::listen(), relay: Web::agreeable(), folder: tempfile::tempdir().unwrap() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Empty if it is not there.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Makes `launch` a worker of this node.
    pub fn configure(&self, launch: Launch, role: &str) -> Launch {
        self.on_ranks(launch, role, 1)
    }

    pub fn on_ranks(&self, launch: Launch, role: &str, ranks: usize) -> Launch {
        self.as_worker(launch.on_cpu(ranks), role)
    }

    pub fn as_worker(&self, launch: Launch, role: &str) -> Launch {
        let log = json!({"dir": self.path("logs"), "level": "INFO", "filename": "worker.log"});
        let launch = launch.option("--records", self.path("records.json"));
        (launch.env("cw_worker_role", role))
            .env("CW_NODE_URL", self.node.url())
            .env("CW_WORKER_URL", format!("http://{}/v1/worker", self.relay.address))
            .env("cw_data_dir__models__huggingface", cache())
            .env("CW_PID_FILE", self.path("worker.pid"))
            .env("cw_log", log.to_string())
            .env("no_proxy", "127.0.0.1")
    }

    pub fn alone(&self, role: &str) -> Launch {
        self.configure(Launch::new("node").arg("--unverified"), role)
    }

    /// Only `verify` records its passes.
    pub fn delegating(&self, role: &str) -> Launch {
        let launch = Launch::new("node").arg("--no-self-verify");
        self.configure(launch.option("--delegate", self.delegate()), role)
    }

    /// It runs in the rig's folder.
    pub fn self_verifying(&self, tokens: usize) -> Launch {
        let launch = Launch::new("node").within(self.path(""));
        let launch = launch.option("--verify-tokens", tokens.to_string());
        self.configure(launch.option("--delegate", self.delegate()), "inference")
    }

    /// The ids of the tasks that the delegate has got.
    pub fn delegated(&self) -> Vec<String> {
        self.read("journal")
            .lines()
            .filter_map(|it| it.strip_prefix("task "))
            .map(String::from)
            .collect()
    }

    /// The tasks that wait for a replay.
    pub fn kept(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path("replays")).into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    pub fn write_script(&self, name: &str, script: &str) {
        write_program(&self.path(name), &format!("#!/bin/sh\n{script}\n"));
    }

    pub fn delegate(&self) -> String {
        let program = launcher().with_file_name("stand-in-delegate");
        format!("exec '{}' '{}'", program.display(), self.folder.path().display())
    }

    #[track_caller]
    pub fn start(&self, launch: Launch) -> (Running, Worker) {
        let mut launch = launch.start();
        let worker = self.node.accept(&mut launch);
        (launch, worker)
    }

    /// The output folder of the task `id`.
    pub fn output(&self, id: &str) -> PathBuf {
        let folder = self.path("results").join(id);
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    /// The bytes of `0.json`, or the traceback. The folder must hold nothing else.
    #[track_caller]
    pub fn run(&self, worker: &mut Worker, id: &str, args: &str) -> Result<String, String> {
        worker.send_inference(id, 1, args, &self.output(id));
        self.result(worker, id)
    }

    #[track_caller]
    pub fn result(&self, worker: &mut Worker, id: &str) -> Result<String, String> {
        let (outcome, folder) = (worker.outcome(id), self.output(id));
        assert_eq!(files(&folder), if outcome.is_ok() { vec!["0.json"] } else { vec![] });
        outcome.map(|()| fs::read_to_string(folder.join("0.json")).unwrap())
    }
}

/// Makes `folder` a copy of a tiny model that has no EOS token, and so gives whole answers.
pub fn copy_endless(model: &str, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    let source = Tiny::get().model(model);
    for name in files(&source) {
        fs::copy(source.join(&name), folder.join(name)).unwrap();
    }
    fs::write(folder.join("generation_config.json"), r#"{"pad_token_id": 0}"#).unwrap();
}

pub fn cache() -> &'static Path {
    SNAPSHOT.ancestors().nth(3).unwrap()
}

pub fn files(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.into_string().unwrap()).collect()
}

/// The verdicts that a node would find in a failure.
#[track_caller]
pub fn verdicts<T: std::fmt::Debug>(outcome: &Result<T, String>) -> Vec<&'static str> {
    let traceback = outcome.as_ref().unwrap_err();
    [INVALID, NOT_DOWNLOADED, EXECUTION].into_iter().filter(|it| traceback.contains(it)).collect()
}

/// The launch's living processes of that name, which the kernel cuts to 15 bytes.
pub fn named(launch: &Running, name: &str) -> Vec<Process> {
    let has_name = |process: &Process| process.status("Name").as_deref() == Some(name);
    launch.descendants().into_iter().filter(has_name).collect()
}

/// Returns once the log has said `words` this many times.
#[track_caller]
pub fn wait_for_log(launch: &mut Running, words: &str, times: usize) {
    launch.wait_until(|launch| launch.stderr().matches(words).count() >= times);
}

/// Ends it as a service manager does, and returns its log.
#[track_caller]
pub fn stop(launch: Running) -> String {
    launch.process().signal(libc::SIGTERM);
    let finished = launch.finish();
    assert_eq!(finished.status.code(), Some(0), "{}", finished.stderr);
    finished.stderr
}
