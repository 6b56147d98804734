//! Real CPU ranks under `node --listen`, as they load, change model and are killed.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::thread;

use crynux_tests::stand_in_node::Worker;
use crynux_tests::{Launch, Process, Served, chat_task, rank_program};
use serde_json::{Value, json};

use super::HOSTILE;
use super::browser::Browser;
use crate::node::rig::{Rig, SHORT_RESULT, SNAPSHOT, short_task, stop};

/// A worker whose new ranks wait to start for as long as the rig has a file named `gate`.
fn start(rig: &Rig) -> (Served, Worker) {
    let (gate, rank) = (rig.path("gate"), rank_program());
    let (gate, rank) = (gate.display(), rank.display());
    let script =
        format!("#!/bin/sh\nwhile [ -e '{gate}' ]; do sleep 0.05; done\nexec '{rank}' \"$@\"\n");
    fs::write(rig.path("rank"), script).unwrap();
    fs::set_permissions(rig.path("rank"), Permissions::from_mode(0o755)).unwrap();
    let launch = Launch::new("node").arg("--unverified").option("--step-timeout", "600");
    let launch = launch.option("--rank-program", rig.path("rank"));
    let mut served = Served::start(rig.on_ranks(launch, "inference", 2));
    let worker = rig.node.accept(&mut served.launch);
    (served, worker)
}

/// A task for the usual model under another name.
fn task_for(rig: &Rig, name: &str) -> String {
    symlink(&*SNAPSHOT, rig.path(name)).unwrap();
    let model = rig.path(name).display().to_string();
    chat_task(&model, "The lighthouse keeper", json!({"max_new_tokens": 4})).to_string()
}

fn rank(served: &Served, rank: usize) -> Value {
    served.get("/status").json()["plan"]["ranks"][rank].take()
}

fn kill_behind_the_gate(rig: &Rig, rank: &Value) {
    fs::write(rig.path("gate"), "").unwrap();
    Process(rank["pid"].as_u64().unwrap() as u32).signal(libc::SIGKILL);
}

#[test]
fn only_a_first_load_and_a_recovery_are_unready() {
    let rig = Rig::new();
    let (mut served, mut worker) = start(&rig);
    let reaches = |served: &Served, state: &str, code: u16| {
        while served.get("/ready").json()["state"] != state {
            assert!(served.get("/status").json()["uptime_seconds"].as_u64() < Some(600), "{state}");
            thread::sleep(std::time::Duration::from_millis(10));
        }
        assert_eq!((served.get("/ready").status, served.get("/health").status), (code, 200));
    };
    reaches(&served, "idle", 503);
    fs::write(rig.path("gate"), "").unwrap();
    worker.send_inference("first", 1, &short_task(), &rig.output("first"));
    reaches(&served, "starting", 503);
    fs::remove_file(rig.path("gate")).unwrap();
    rig.result(&mut worker, "first").unwrap();
    reaches(&served, "serving", 200);

    let other = task_for(&rig, "other");
    thread::scope(|scope| {
        let (folder, worker) = (rig.output("other"), &mut worker);
        let swap = scope.spawn(move || {
            worker.send_inference("other", 1, &other, &folder);
            worker.outcome("other").unwrap();
        });
        while !swap.is_finished() {
            assert_eq!(served.get("/ready").status, 200);
        }
    });
    assert_eq!(served.get("/status").json()["plan"]["model"], json!(rig.path("other")));

    kill_behind_the_gate(&rig, &rank(&served, 1));
    reaches(&served, "recovering", 503);
    fs::remove_file(rig.path("gate")).unwrap();
    served.wait_until_ready();

    let metrics = served.get("/metrics").text();
    for sample in [
        "restarts_total 1",
        r#"tasks_total{kind="llm",outcome="succeeded"} 2"#,
        "generated_tokens_total 8",
        r#"rank_serving{rank="1"} 1"#,
    ] {
        assert!(metrics.contains(&format!("crynux_launch_{sample}\n")), "no {sample}: {metrics}");
    }
    assert!(!served.get("/status").text().contains("lighthouse"));
    assert_eq!(served.post("/v1/chat/completions", &json!({})).status, 404);
    stop(served.launch);
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_follows_a_rank_kill() {
    let mut browser = Browser::start();
    let rig = Rig::new();
    let (served, mut worker) = start(&rig);
    browser.open(&served.url);
    browser.wait_for("#plan", "No model is loaded");
    assert_eq!(browser.text("#chat"), "");

    let task = task_for(&rig, HOSTILE);
    let quiet = rig.run(&mut worker, "quiet", &task).unwrap();
    rig.run(&mut worker, "invalid", "{}").unwrap_err();
    browser.wait_for("#tasks", "Task args invalid");
    browser.wait_for("#tasks", HOSTILE);
    browser.wait_for("#plan h3", HOSTILE);
    browser.wait_for("#state", "Serving");
    browser.assert_no_markup();
    browser.assert_fits_every_screen();
    let shares = "[...it.children].map((share) => [share.innerText, share.style.left])";
    let stages = [0, 1].map(|number| rank(&served, number));
    assert_eq!(stages[1]["layers"]["end"], 6);
    let border = browser.on(".grid", shares);
    assert_eq!((&border[0], &border[1][0]), (&json!(["Rank 0", "0%"]), &json!("Rank 1")));
    let left: f64 = border[1][1].as_str().unwrap().trim_end_matches('%').parse().unwrap();
    assert_eq!((left * 6.0 / 100.0).round(), stages[1]["layers"]["start"].as_f64().unwrap());

    kill_behind_the_gate(&rig, &stages[1]);
    worker.send_inference("waiting", 1, &task, &rig.output("waiting"));
    browser.wait_for("#state", "Recovering");
    browser.wait_for("#plan tbody tr:last-child", "Rank 1 Starting");
    browser.wait_for("#fault", "SIGKILL");
    browser.wait_for("#fault", "Recovering: replacing it, restart 1 of 10.");
    browser.wait_for("#tasks tbody tr", "Running");
    fs::remove_file(rig.path("gate")).unwrap();
    assert_eq!(rig.result(&mut worker, "waiting").unwrap(), quiet);
    browser.wait_for("#succeeded", "2");
    browser.wait_for("#state", "Serving");
    assert_eq!(browser.text("#restarts"), "1");
    browser.wait_for("#fault", "Recovered in");
    assert!(!browser.text("#fault").contains("replacing"));
    let (survivor, successor) = (&stages[0]["pid"], &rank(&served, 1)["pid"]);
    assert_ne!(successor, &stages[1]["pid"]);
    assert!(browser.text("#plan tbody tr:first-child").ends_with(&format!(" {survivor} 0")));
    assert!(browser.text("#plan tbody tr:last-child").ends_with(&format!(" {successor} 1")));

    stop(served.launch);
    browser.wait_for("#state", "Offline");
}

#[test]
fn a_port_that_is_taken_costs_no_task() {
    let (rig, taken) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = taken.local_addr().unwrap().to_string();
    let (launch, mut worker) = rig.start(rig.alone("inference").option("--listen", address));
    assert_eq!(rig.run(&mut worker, "text", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    assert!(stop(launch).contains("without a status page"));

    let (launch, _worker) = rig.start(rig.alone("download").option("--listen", "127.0.0.1:0"));
    assert!(!stop(launch).contains("listening on"));
}
