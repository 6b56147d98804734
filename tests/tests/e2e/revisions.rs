//! `--revision`, and `download --update`.

use std::fs;
use std::path::{Path, PathBuf};

use crynux_tests::{Launch, Tiny};

use crate::machines::rendezvous::Rendezvous;
use crate::tiny_hub::{COMMIT, OLD_COMMIT, TinyHub, tree};

const LLM: &str = "vision/qwen3-5";
const PIPELINE: &str = "diffusion/sd15";

fn old_snapshot(hub: &TinyHub, model: &str) -> PathBuf {
    hub.snapshot(model).with_file_name(OLD_COMMIT)
}

fn prompt(hub: &TinyHub) -> Launch {
    let launch = Launch::run_on_cpu(1).option("--model", LLM);
    hub.serving(launch.args(["--prompt", "Hi", "--max-new-tokens", "2"]))
}

#[test]
fn a_cache_of_commits_is_used_offline_by_commit_and_otherwise_lists_them() {
    let hub = TinyHub::start();
    for model in [LLM, PIPELINE] {
        let download = Launch::new("download").args([model, "--revision", OLD_COMMIT]);
        let printed = hub.serving(download).succeeds();
        assert_eq!(Path::new(printed.trim_end()), old_snapshot(&hub, model));

        let plan =
            || hub.serving(Launch::new("plan").on_cpu(1).args(["--offline", "--model", model]));
        plan().option("--revision", OLD_COMMIT).succeeds();
        plan().option("--revision", COMMIT).fails_with(&["is not in the cache"]);
        plan().fails_with(&["main is missing", "--revision", OLD_COMMIT]);
    }
    prompt(&hub).args(["--offline", "--revision", OLD_COMMIT]).succeeds();
}

#[test]
fn a_pipelines_revision_is_not_asked_of_its_lora() {
    let (hub, lora, folder) =
        (TinyHub::start(), "diffusion/sd15-kohya", tempfile::tempdir().unwrap());
    let image = Launch::new("image").on_cpu(1).within(&folder);
    let image = image.args(["--model", PIPELINE, "--revision", "old", "--lora", lora]);
    hub.serving(image.args(["--prompt", "a kite", "--steps", "1", "--size", "64x64"])).succeeds();
    assert!(old_snapshot(&hub, PIPELINE).exists() && !hub.snapshot(PIPELINE).exists());
    assert!(hub.snapshot(lora).exists() && !old_snapshot(&hub, lora).exists());
}

#[test]
fn an_update_moves_main_without_downloading_what_is_unchanged() {
    for (model, variant) in [(LLM, &[][..]), (PIPELINE, &["--variant", "fp16"])] {
        let hub = TinyHub::start();
        let download = || hub.serving(Launch::new("download").arg(model).args(variant));
        download().option("--revision", "old").succeeds();
        // This is the cache of someone who downloaded `main` when it was at that commit.
        let refs = old_snapshot(&hub, model).join("../../refs");
        fs::rename(refs.join("old"), refs.join("main")).unwrap();
        assert!(download().succeeds().contains(OLD_COMMIT));

        for said in [format!("from commit {OLD_COMMIT} to {COMMIT}"), "is up to date".into()] {
            let finished = download().arg("--update").finish();
            assert!(finished.status.success() && finished.stderr.contains(&said), "{finished:?}");
            assert_eq!(Path::new(finished.stdout.trim_end()), hub.snapshot(model));
        }
        assert!(download().arg("--offline").succeeds().contains(COMMIT));
        assert_eq!(tree(&hub.snapshot(model)), tree(&old_snapshot(&hub, model)));
        assert_eq!(hub.sent(""), [""; 0]);
    }
}

#[test]
fn a_follower_downloads_the_leaders_commit() {
    let (hub, rendezvous, home) =
        (TinyHub::start(), Rendezvous::new(), tempfile::tempdir().unwrap());
    let follower = rendezvous.machine(1, prompt(&hub)).start();
    // As on another machine, the follower finds nothing at the leader's path.
    let leader = prompt(&hub).within(&home).option("--cache-dir", "/proc/self/cwd/cache");
    rendezvous.machine(0, leader.option("--revision", "old")).succeeds();
    assert!(follower.finish().status.success());
    assert!(old_snapshot(&hub, LLM).join("model.safetensors").exists());
    assert!(!hub.snapshot(LLM).exists());
}

#[test]
fn a_revision_or_an_update_that_makes_no_sense_is_refused() {
    let (hub, folder) = (TinyHub::start(), Tiny::made_by("vision").model("qwen3-5"));
    let launch = |line: &str| {
        let mut words = line.split(' ').map(|it| if it == "DIR" { &folder } else { Path::new(it) });
        hub.serving(Launch::new(words.next().unwrap().to_str().unwrap()).args(words))
    };
    for (line, cause) in [
        ("run --prompt Hi --model DIR --revision old", "local path"),
        ("image --prompt Hi --model DIR --revision old", "local path"),
        ("serve --model DIR --revision old", "local path"),
        ("plan --model DIR --revision old", "local path"),
        ("bench decode --device cpu --model DIR --revision old", "local path"),
        ("verify --delegate false --model DIR --revision old", "local path"),
        ("download DIR --revision old", "local path"),
        ("download DIR --update", "local path"),
        ("serve --model a/b --model a/c --revision old", "for one --model"),
        ("node --unverified --revision old", "the node chooses"),
        ("download a/b --revision ../old", "not a commit"),
        ("download a/b --update --offline", "while offline"),
        (&format!("download a/b --update --revision {COMMIT}"), "never changes"),
    ] {
        launch(line).fails_with(&[cause]);
    }
    assert!(hub.web.requests().is_empty() && !hub.cache().exists());
    launch(&format!("download {LLM} --revision new")).fails_with(&["no commit, branch or tag new"]);
}
