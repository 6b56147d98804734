use std::fs;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use crynux_tests::injection::{Fault, Injection, Moment};
use crynux_tests::{Launch, Running};
use serde_json::{Value, json};

use crate::stand_ins::{Rig, assert_exit};

const MARKUP: &str = "<img src=x>&";

/// A shape whose steps are mostly arithmetic, in a folder with markup in its name.
fn shape(parent: &Path) -> PathBuf {
    let config = json!({
        "model_type": "llama", "vocab_size": 256, "hidden_size": 512, "intermediate_size": 2048,
        "num_hidden_layers": 2, "num_attention_heads": 8, "max_position_embeddings": 128,
        "dtype": "float32",
    });
    let folder = parent.join(MARKUP);
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    folder
}

fn study(folder: &Path, ranks: usize) -> Launch {
    let launch = Launch::new("bench").arg("scaling").on_cpu(ranks).option("--model", shape(folder));
    let launch = launch.args(["--prompt-tokens", "64", "--new-tokens", "24", "--runs", "2"]);
    launch.option("--html", folder.join("report.html"))
}

#[test]
fn each_mode_is_measured_or_excused_and_the_page_keeps_text_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let report = study(folder.path(), 3).json();
    let names = |key: &str| -> Vec<String> {
        let name = |it: &Value| format!("{} {}", it["ranks"], it["mode"].as_str().unwrap());
        report[key].as_array().unwrap().iter().map(name).collect()
    };
    let measured =
        ["1 device_map", "2 tensor_parallel", "2 device_map", "2 replicas", "3 replicas"];
    assert_eq!(names("points"), measured);
    assert_eq!(names("skipped"), ["3 tensor_parallel", "3 device_map"]);

    for point in report["points"].as_array().unwrap() {
        let ranks = point["ranks"].as_f64().unwrap();
        for phase in ["prefill", "decode"] {
            let figure = |of: &Value, key: &str| of[key].as_f64().unwrap();
            let (pace, alone) = (&point[phase], &report["points"][0][phase]);
            let efficiency = figure(pace, "tokens_per_s") / (ranks * figure(alone, "tokens_per_s"));
            assert_eq!(figure(pace, "efficiency"), efficiency);
            assert_eq!(pace["likely_cause"].is_string(), efficiency < 0.8, "{point}");
            let exchanges = ranks > 1.0 && point["mode"] != "replicas";
            assert_eq!(pace["ranks"].as_array().unwrap().len() as f64, ranks);
            for rank in pace["ranks"].as_array().unwrap() {
                assert!(figure(rank, "compute_ms") > 0.0, "{point}");
                assert_eq!(figure(rank, "communication_ms") > 0.0, exchanges, "{point}");
            }
        }
    }
    let page = fs::read_to_string(folder.path().join("report.html")).unwrap();
    assert!(page.contains("<svg") && page.contains("&lt;img src=x&gt;&amp;"), "{page}");
    assert!(!page.contains("<img"), "{page}");
}

/// Lets the slot's process run for a sixteenth of the time, until the launcher has printed.
fn slow_down(launch: &mut Running, slot: usize) {
    let argument = format!("--slot={slot}");
    launch.wait_until(|launch| {
        let victim = launch.descendants().into_iter().find(|it| it.arguments().contains(&argument));
        while let Some(victim) = victim.filter(|it| it.arguments().contains(&argument)) {
            victim.signal(libc::SIGSTOP);
            thread::sleep(Duration::from_millis(15));
            victim.signal(libc::SIGCONT);
            thread::sleep(Duration::from_millis(1));
        }
        !launch.stdout().is_empty()
    });
}

#[test]
fn a_rank_that_is_slowed_on_purpose_is_the_one_named() {
    let folder = tempfile::tempdir().unwrap();
    let launch = study(folder.path(), 2).option("--modes", "tensor-parallel");
    let mut launch = launch.arg("--json").start();
    slow_down(&mut launch, 1);
    let report: Value = serde_json::from_str(&launch.finish().stdout).unwrap();
    assert_eq!(report["points"][1]["straggler"]["rank"], 1, "{report:#}");
    let page = fs::read_to_string(folder.path().join("report.html")).unwrap();
    assert!(page.contains("rank 1 (cpu) is a straggler"), "{page}");
}

#[test]
fn a_point_that_fails_leaves_the_others_in_the_report() {
    let rig = Rig::new(&[Injection::always(1, Moment::Load, Fault::Raise(libc::SIGKILL))]);
    let launch = rig.with_model(Launch::new("bench").arg("scaling").on_cpu(2));
    let launch = launch.option("--rank-program", rig.path("rank")).option("--max-restarts", "0");
    let launch = launch.args(["--modes", "tensor-parallel", "--prompt-tokens", "4", "--json"]);
    let finished = launch.option("--html", rig.path("report.html")).finish();
    assert_exit(&finished, 3, &["SIGKILL"]);
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    assert_eq!(report["points"].as_array().unwrap().len(), 1);
    assert!(fs::read_to_string(rig.path("report.html")).unwrap().contains("it failed: "));
}

#[test]
fn a_report_that_cannot_be_written_is_refused_before_anything_runs() {
    let launch = Launch::new("bench").arg("scaling").on_cpu(1).option("--model", "/no/such/model");
    launch.option("--html", "/no/such/report.html").fails_with(&["cannot write in /no/such"]);
}
