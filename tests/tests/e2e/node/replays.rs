//! Self-verification, with a tiny model on real ranks.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

use crynux_tests::stand_in_node::Worker;
use crynux_tests::{Running, Served, chat_task, launcher};
use serde_json::{Value, json};

use super::rig::{Rig, copy_endless, stop, wait_for_log};

const TOKENS: usize = 20;
const RELEASED: &str = include_str!("../../../fixtures/verified-0.1.0.json");

fn task(prompt: &str, seed: u32, mut settings: Value) -> String {
    settings["max_new_tokens"] = TOKENS.into();
    let mut task = chat_task("model", prompt, settings);
    task["seed"] = seed.into();
    task.to_string()
}

fn heartbeat(prompt: &str, seed: u32) -> String {
    task(prompt, seed, json!({"do_sample": false, "temperature": 0, "repetition_penalty": 1.1}))
}

fn sampled(seed: u32) -> String {
    task("Hello", seed, json!({"do_sample": true, "temperature": 0.7, "top_p": 0.8}))
}

fn with_model() -> Rig {
    let rig = Rig::new();
    copy_endless("llama", &rig.path("model"));
    rig
}

/// A node whose model has passed on the task `honest`. Its delegate adds a line break to the result
/// of the task `planted`.
fn passed_then_planting() -> (Rig, Running, Worker) {
    let rig = with_model();
    let run = format!("'{}' run --device cpu --threads 1 \"$@\" || exit", launcher().display());
    let plant = "for folder; do :; done; case $folder in *planted) echo >>\"$folder/0.json\"; esac";
    rig.write_script("run", &format!("{run}\n{plant}"));
    let (mut launch, mut worker) = rig.start(rig.self_verifying(1));
    rig.run(&mut worker, "honest", &heartbeat("One", 1)).unwrap();
    wait_for_log(&mut launch, "now runs natively", 1);
    (rig, launch, worker)
}

fn records(rig: &Rig) -> Value {
    serde_json::from_str(&rig.read("records.json")).unwrap()
}

#[test]
fn tasks_start_with_the_delegate_and_become_native_with_the_same_bytes() {
    let rig = with_model();
    fs::write(rig.path("records.json"), RELEASED).unwrap();
    let mut served = Served::start(rig.self_verifying(2 * TOKENS));
    let mut worker = rig.node.accept(&mut served.launch);
    let mut run = |id, task: &str| rig.run(&mut worker, id, task).unwrap();

    let first = run("first", &heartbeat("One", 1));
    wait_for_log(&mut served.launch, "agrees with the stock worker", 1);
    // No pass yet, but this very task has agreed.
    assert_eq!(run("repeated", &heartbeat("One", 2)), first);
    run("second", &heartbeat("Two", 3));
    wait_for_log(
        &mut served.launch,
        "now runs natively: greedy, long answer, repetition_penalty",
        1,
    );
    let third = run("third", &heartbeat("Three", 4));

    let drawn = run("sampled", &sampled(5));
    wait_for_log(&mut served.launch, "now runs natively: sampling, temperature, top_k, top_p", 1);
    assert_ne!(run("drawn anew", &sampled(6)), drawn);
    assert_eq!(run("drawn again", &sampled(5)), drawn);
    let mut unknown: Value = serde_json::from_str(&heartbeat("Three", 4)).unwrap();
    unknown["<b>new</b>"] = 1.into();
    assert_eq!(run("unknown", &unknown.to_string()), third);
    assert_eq!(rig.delegated(), ["first", "second", "sampled", "unknown"]);
    assert!(rig.kept().is_empty());

    let routing = served.get("/status").json()["routing"].take();
    assert!(routing["speed_up"].as_f64() > Some(0.0), "{routing}");
    assert_eq!(routing["verifying"], json!([]));
    assert!(served.get("/metrics").text().contains("\ncrynux_launch_native_tasks_ratio 0.5\n"));
    assert_eq!(routing["delegated"][0]["tasks"], 2);
    stop(served.launch);

    let (now, released) = (records(&rig), serde_json::from_str::<Value>(RELEASED).unwrap());
    assert_eq!(now["passes"][0], released["passes"][0]);
    assert_eq!(
        (&now["version"], &now["differences"]),
        (&released["version"], &released["differences"])
    );
}

#[test]
fn one_difference_keeps_a_model_with_the_delegate_even_after_a_pass() {
    let (rig, mut launch, mut worker) = passed_then_planting();

    assert!(rig.run(&mut worker, "planted", &sampled(2)).unwrap().ends_with('\n'));
    launch.wait_until(|_| records(&rig)["passes"] == json!([]) && rig.kept().is_empty());
    rig.run(&mut worker, "after", &heartbeat("One", 1)).unwrap();
    assert_eq!(rig.delegated(), ["honest", "planted", "after"]);
    assert!(rig.kept().is_empty());
    let log = stop(launch);
    assert!(log.contains("\"after\" goes to the delegate: this model's results differed"), "{log}");
}

#[test]
fn a_difference_that_cannot_be_recorded_stops_all_native_tasks() {
    let (rig, mut launch, mut worker) = passed_then_planting();
    fs::remove_file(rig.path("records.json.lock")).unwrap();
    fs::create_dir(rig.path("records.json.lock")).unwrap();

    rig.run(&mut worker, "planted", &sampled(2)).unwrap();
    wait_for_log(&mut launch, "cannot write the records", 1);
    rig.run(&mut worker, "after", &heartbeat("One", 1)).unwrap();
    assert_eq!(rig.delegated(), ["honest", "planted", "after"]);
    assert_eq!(rig.kept().len(), 1);
    stop(launch);
}

#[test]
fn a_kept_task_is_private_and_is_replayed_after_a_restart() {
    let rig = with_model();
    rig.write_script("stuck", "[ -n \"$LD_TRACE_LOADED_OBJECTS\" ] || [ -e \"$0.off\" ] || exec sleep 600\nexec \"$RANK\" \"$@\"");
    let launch = || {
        let launch = rig.self_verifying(1).option("--rank-program", rig.path("stuck"));
        launch.env("RANK", crynux_tests::rank_program())
    };
    let (first, mut worker) = rig.start(launch());
    rig.run(&mut worker, "kept", &heartbeat("A secret", 1)).unwrap();
    let [file] = &rig.kept()[..] else { panic!("expected one kept task") };
    assert!(fs::read_to_string(file).unwrap().contains("A secret"));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let log = stop(first);
    let stale = file.with_file_name("kept-task-stale.json");
    fs::copy(file, &stale).unwrap();
    File::open(&stale).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    stop(rig.start(rig.alone("inference")).0);
    assert_eq!(rig.kept(), [file.as_path()]);

    fs::write(rig.path("stuck.off"), "").unwrap();
    let (mut second, _worker) = rig.start(launch());
    wait_for_log(&mut second, "now runs natively", 1);
    second.wait_until(|_| rig.kept().is_empty());
    assert!(![log, stop(second), rig.read("records.json")].concat().contains("secret"));
}

#[test]
fn a_verdict_or_a_reply_that_we_would_not_give_is_a_difference() {
    for (id, cause) in
        [("proved", "differs from ours in proof"), ("rejected", "calls a task invalid")]
    {
        let rig = with_model();
        fs::write(rig.path("extra"), r#"{"proof": "needed"}"#).unwrap();
        if id == "rejected" {
            rig.write_script("run", "echo Task args invalid >&2; exit 1");
        }
        let (launch, mut worker) = rig.start(rig.self_verifying(1));
        worker.send_inference(id, 1, &heartbeat("One", 1), &rig.output(id));
        assert_eq!(worker.result(id)["proof"], "needed");
        assert!(rig.kept().is_empty());
        assert_eq!(records(&rig)["differences"][0]["conditions"]["model"], "model");
        assert!(stop(launch).contains(cause));
    }
}
