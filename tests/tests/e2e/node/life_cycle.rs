//! Starting, settings and stopping.

use std::fs;
use std::net::TcpListener;

use crynux_tests::Launch;
use serde_json::json;

use super::rig::{Rig, stop};
use super::web::Web;

#[test]
fn a_worker_registers_and_leaves_no_trace() {
    let rig = Rig::new();
    let launch = rig.alone("inference").env("CRYNUX_LAUNCH_CONTEXT", "");
    let (mut launch, mut worker) = rig.start(launch.env("CRYNUX_LAUNCH_LOG", "INFO"));
    assert_eq!(worker.hello, json!({"version": "3.5.0", "role": "inference"}));
    assert_eq!(rig.read("worker.pid"), launch.process().0.to_string());
    launch.wait_until(|_| !rig.relay.requests().is_empty());

    let log = stop(launch);
    assert_eq!(worker.read(), None);
    assert_eq!(rig.relay.requests(), ["POST /v1/worker/3.5.0", "DELETE /v1/worker/3.5.0"]);
    assert!(!rig.path("worker.pid").exists());
    assert!(log.contains("as inference worker 7"), "{log}");
    assert_eq!(rig.read("logs/worker.log"), log);
}

#[test]
fn the_relay_is_reached_through_the_proxy_and_the_node_is_not() {
    let (rig, proxy) = (Rig::new(), Web::agreeable());
    let setting = json!({"host": "127.0.0.1", "port": proxy.address.port(), "username": ""});
    let (mut launch, _worker) =
        rig.start(rig.alone("inference").env("cw_proxy", setting.to_string()));
    launch.wait_until(|_| proxy.requests().iter().any(|request| request.starts_with("POST")));
    stop(launch);
    assert!(proxy.requests()[0].contains(&rig.relay.address.to_string()));
    assert!(rig.relay.requests().is_empty());
}

#[test]
fn a_worker_waits_for_a_node_that_is_not_up() {
    let rig = Rig::new();
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("ws://{}/", mute.local_addr().unwrap());
    let mut launch = rig.alone("download").env("CW_NODE_URL", url).start();
    for _ in 0..3 {
        drop(mute.accept().unwrap());
    }
    launch.wait_until(|launch| launch.stderr().contains("waiting for the node"));
    assert_eq!(stop(launch).lines().filter(|line| line.contains("WARN")).count(), 1);
}

#[test]
fn a_worker_that_cannot_be_trusted_or_run_does_not_start() {
    let rig = Rig::new();
    rig.configure(Launch::new("node"), "inference").fails_with(&["--delegate", "--unverified"]);
    rig.alone("inference").option("--numerics", "invariant").fails_with(&["invariant"]);
    rig.alone("training").fails_with(&["cw_worker_role", "inference or download"]);
    rig.alone("inference").env("CW_NODE_URL", "").fails_with(&["cw_node_url", "not set"]);
    rig.alone("inference").env("cw_log", "logs").fails_with(&["cw_log", "JSON"]);
    rig.alone("inference").env("CW_PID_FILE", rig.path("no/pid")).fails_with(&["pid file"]);

    let broken = Launch::new("node").option("--delegate", "echo no such venv >&2; exit 3");
    rig.configure(broken, "inference").fails_with(&["delegate", "code 3", "no such venv"]);
    assert!(rig.read("logs/worker.log").contains("no such venv"));
    assert!(!fs::exists(rig.path("worker.pid")).unwrap());
}
