//! What a later release of the node or the stock worker may add.

use std::fs;

use crynux_tests::stand_in_node::inference;
use serde_json::{Value, json};

use super::delegated::verify;
use super::rig::{Rig, SHORT_RESULT, named, short_task, stop, wait_for_log};

fn frames(rig: &Rig) -> Vec<Value> {
    rig.read("frames").lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

#[test]
fn a_verified_task_with_a_key_that_we_do_not_know_goes_to_the_delegate_whole() {
    let rig = Rig::new();
    verify(&rig);
    let (launch, mut worker) = rig.start(rig.delegating("inference"));
    let args: Value = serde_json::from_str(&short_task()).unwrap();
    let with = |pointer: &str, key: &str| {
        let mut args = args.clone();
        args.pointer_mut(pointer).unwrap()[key] = "3.5.0".into();
        args.to_string()
    };
    for (id, args) in [
        ("version", with("", "version")),
        ("top", with("", "adapter")),
        ("setting", with("/generation_config", "presence_penalty")),
        ("message", with("/messages/0", "name")),
    ] {
        assert_eq!(rig.run(&mut worker, id, &args).as_ref(), Ok(&*SHORT_RESULT));
    }
    for (key, task_type) in [("deadline", 1), ("execution_model_files", 1), ("models", 9)] {
        let mut task = inference(key, task_type, &short_task(), &rig.output(key));
        task[key] = json!([]);
        worker.send_task(task.clone());
        assert_eq!(worker.outcome(key), Ok(()));
        assert_eq!(frames(&rig).pop().unwrap(), json!({"task": task}));
    }
    let delegated = ["top", "setting", "message", "deadline", "execution_model_files", "models"];
    assert_eq!(rig.delegated(), delegated);
    let log = stop(launch);
    assert!(log.contains("the key generation_config.presence_penalty is not known"), "{log}");
}

#[test]
fn greetings_replies_and_other_frames_are_relayed_whole() {
    let rig = Rig::new();
    fs::write(rig.path("extra"), r#"{"new": [1, null]}"#).unwrap();
    let (mut launch, welcome) =
        (rig.delegating("inference").start(), json!({"worker_id": 7, "a": 1}));
    let mut worker = rig.node.accept_with(&mut launch, welcome.clone());
    assert_eq!(worker.hello, json!({"version": "3.5.7", "role": "inference", "new": [1, null]}));
    worker.send_inference("image", 0, "{}", &rig.output("image"));
    assert_eq!(worker.result("image"), json!({"status": "success", "new": [1, null]}));
    assert!(frames(&rig).contains(&welcome));

    worker.send_task(json!({"task_name": "benchmark", "task_id": "odd"}));
    assert_eq!(worker.read().unwrap()["task_name"], "benchmark");
    // It comes while the delegate runs the task that it is about.
    worker.send_inference("hang", 0, "{}", &rig.output("hang"));
    worker.send(r#"{"cancel": "hang"}"#);
    assert_eq!(worker.read().unwrap()["echo"]["cancel"], "hang");

    drop(worker);
    let mut worker = rig.node.accept_with(&mut launch, welcome);
    worker.send("what the delegate drops its socket over");
    assert_eq!(worker.read(), None);
    rig.node.accept(&mut launch);
    assert!(stop(launch).contains("the delegate has dropped its socket"));
}

#[test]
fn a_release_that_is_not_described_gets_every_task() {
    let rig = Rig::new();
    fs::write(rig.path("version"), "3.6.0").unwrap();
    let (mut launch, mut worker) = rig.start(rig.self_verifying(1));
    assert_eq!(worker.hello["version"], "3.6.0");
    assert_eq!(rig.run(&mut worker, "text", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    wait_for_log(&mut launch, "does not know the stock worker's release 3.6.0", 2);
    assert!(rig.kept().is_empty() && named(&launch, "crynux-rank").is_empty());
    stop(launch);
}

#[test]
fn the_delegate_gets_the_nodes_settings_but_for_its_own_files_and_addresses() {
    let log = json!({"dir": "logs", "level": "ERROR", "filename": "a", "max_bytes": 9, "new": [1]});
    for (host, scheme) in [("", "http:"), ("127.0.0.1", "unregistered:")] {
        let rig = Rig::new();
        let proxy = json!({"host": host, "port": rig.relay.address.port()}).to_string();
        let launch = rig.delegating("download").within(rig.path("")).env("cw_log", log.to_string());
        let (launch, _worker) = rig.start(launch.env("cw_proxy", &proxy).env("cw_new", "kept"));
        let [delegate] = named(&launch, "stand-in-delega")[..] else { panic!("expected one") };
        let setting = |name| delegate.variable(name).unwrap();
        let mut expected = log.clone();
        expected["filename"] = "crynux-worker-delegate-download.log".into();
        expected["backup_count"] = 5.into();
        assert_eq!(serde_json::from_str::<Value>(&setting("cw_log")).unwrap(), expected);
        assert_eq!([setting("cw_proxy"), setting("cw_new")], [proxy, "kept".into()]);
        assert!(setting("cw_worker_url").starts_with(scheme));
        stop(launch);
    }
}
