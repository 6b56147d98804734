//! `/v1/tasks` gives the stock worker's bytes, however the server answers chats.

use std::fs;

use crynux_tests::{Launch, Mode, Reply, Served, Tiny, chat_task};
use serde_json::{Value, json};

use super::rig::*;
use crate::stand_ins::Rig;

#[test]
fn a_crynux_task_gets_the_stock_workers_bytes() {
    for (ranks, mode, options) in [
        (1, Mode::DeviceMap, &["--numerics", "reference"][..]),
        (1, Mode::DeviceMap, &["--dtype", "float16"]),
        (2, Mode::TensorParallel, &[]),
    ] {
        let served = Served::start(launch("llama", ranks).args(options));
        let before = answer(&served, CHAT, &chat(json!({"logprobs": true})));
        let (tasks, expected) = Tiny::get().cases("llama", mode);
        for (task, expected) in tasks.iter().zip(expected) {
            let reply = Reply::from(served.send("POST /v1/tasks", &[], &fs::read(task).unwrap()));
            assert_eq!(reply.header("x-numerics"), Some("reference"), "{task:?}");
            assert_eq!(reply.text(), expected.result, "{task:?}");
        }
        let after = answer(&served, CHAT, &chat(json!({"logprobs": true})));
        assert_eq!(after["choices"], before["choices"]);
    }
}

#[test]
fn a_task_without_a_dtype_takes_the_checkpoints_and_not_the_servers() {
    let settings = json!({"max_new_tokens": 40, "do_sample": true});
    let mut task = chat_task(&name("llama"), "Hello", settings);
    task["dtype"] = "auto".into();
    let answer = |dtype| {
        let served = Served::start(launch("llama", 1).option("--dtype", dtype));
        let reply = served.post("/v1/tasks", &task);
        (reply.header("x-system-fingerprint").unwrap().to_owned(), reply.text())
    };
    let stock = Launch::run_on_cpu(1).option("--task", "-").stdin(task.to_string()).succeeds();
    assert_eq!(answer("float16"), (answer("bfloat16").0, stock.trim_end().into()));
}

#[test]
fn a_task_of_either_release_is_answered_from_the_served_commit_only() {
    let (cache, commit) = (tempfile::tempdir().unwrap(), "c".repeat(40));
    let folder = cache.path().join("snapshots").join(&commit);
    fs::create_dir(cache.path().join("snapshots")).unwrap();
    std::os::unix::fs::symlink(Tiny::get().model("llama"), &folder).unwrap();
    let launch = Launch::new("serve").on_cpu(1).option("--numerics", "reference");
    let served = Served::start(launch.option("--model", &folder));
    let post = |stop_strings: &[char], keys: Value| {
        let settings = json!({"max_new_tokens": 40, "stop_strings": stop_strings});
        let mut task = chat_task(folder.to_str().unwrap(), "Hello", settings);
        task.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        served.post("/v1/tasks", &task)
    };
    let whole = post(&[], json!({})).json();
    let (at, stop) = content(&whole).char_indices().find(|it| it.1.is_alphabetic()).unwrap();
    // Only the later release cuts the string off.
    let uncut = post(&[stop], json!({})).json();
    assert!(content(&uncut).contains(stop) && content(&uncut).len() < content(&whole).len());
    for revision in [Value::Null, "main".into(), commit.as_str().into()] {
        let cut = post(&[stop], json!({"version": "3.8.0", "revision": revision})).json();
        assert_eq!(content(&cut), content(&whole)[..at].trim_end());
        assert_eq!(cut["choices"][0]["finish_reason"], "stop");
    }
    for (keys, status, named) in [
        (json!({"version": "3.8.0", "revision": "d".repeat(40)}), 404, commit.as_str()),
        (json!({"version": "3.8.0", "sead": 1}), 400, "Task args invalid: sead"),
        (json!({"version": "3.9.0"}), 400, "not supported"),
    ] {
        let reply = post(&[], keys);
        assert_eq!(reply.status, status);
        assert!(reply.text().contains(named), "{named}");
    }
}

#[test]
fn a_task_for_which_stock_differs_is_refused() {
    let rig = Rig::new(&[]);
    let launch = rig.with_stand_ins(Launch::new("serve").on_cpu(3), Mode::TensorParallel);
    let served = Served::start(rig.with_model(launch));
    let post = |settings| {
        served.post(
            "/v1/tasks",
            &chat_task(rig.path("").to_str().unwrap().trim_end_matches('/'), "w4", settings),
        )
    };
    let sampled = post(json!({"max_new_tokens": 4, "do_sample": true}));
    assert_eq!(sampled.status, 400);
    assert!(sampled.text().contains("--mode device-map matches it"));
    assert_eq!(post(json!({"max_new_tokens": 4, "stop_strings": ["x"]})).status, 200);
}

#[test]
fn cards_get_the_variables_that_fix_nccls_sums_only_for_a_task() {
    let rig = Rig::new(&[]);
    let served = Served::start(rig.with_model(rig.command_on_cards("serve", Mode::TensorParallel)));
    let model = rig.path("").to_str().unwrap().trim_end_matches('/').to_owned();
    let task = chat_task(&model, "w4", json!({"max_new_tokens": 4}));
    let completion = json!({"prompt": "w4"});
    for (path, request, starts, in_ring_order) in [
        (COMPLETIONS, &completion, 1, 0),
        ("/v1/tasks", &task, 2, 1),
        ("/v1/tasks", &task, 2, 1),
        (COMPLETIONS, &completion, 3, 1),
    ] {
        answer(&served, path, request);
        let counts = ["Start", "NCCL_ALGO=Ring"].map(|event| rig.count(event));
        assert_eq!(counts, [[starts; 3], [in_ring_order; 3]]);
        assert_eq!(rig.count("NCCL_PAT_ENABLE=0"), [starts; 3]);
    }
    let settings = json!({"max_new_tokens": 4, "do_sample": true, "repetition_penalty": 1.1});
    let mut sampled = chat_task(&model, "w4", settings);
    sampled["version"] = "3.8.0".into();
    answer(&served, "/v1/tasks", &sampled);
    assert_eq!(served.get("/status").json()["restarts"], 0);
}
