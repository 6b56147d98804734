//! A node runs a quantised task itself only once that very quantisation has been verified.

use std::fs;

use crynux_protocol::bitsandbytes::VARIABLE;
use crynux_tests::Launch;
use serde_json::{Value, json};

use super::by_commit::{MODEL, rig, run, task, two_commits};
use super::rig::{Rig, stop};
use crate::bitsandbytes::with_library;
use crate::tiny_hub::{COMMIT, TinyHub};

const NF4: [&str; 2] = ["--bitsandbytes", "nf4"];

fn heartbeat(changes: Value) -> Value {
    let mut arguments = json!({
        "load_in_4bit": true,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": "bfloat16",
        "bnb_4bit_use_double_quant": false,
    });
    arguments.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let settings = json!({"max_new_tokens": 20, "do_sample": false, "repetition_penalty": 1.1});
    task(
        "One",
        json!({
            "quantization_config": {"quant_method": "bitsandbytes", "quant_kwargs": arguments},
            "generation_config": settings,
            "template_args": {"enable_thinking": false},
        }),
    )
}

fn verify(rig: &Rig, hub: &TinyHub, ranks: usize) -> Launch {
    let program = crynux_tests::launcher();
    let stock = format!(
        "exec '{}' node --unverified --stock-version 3.8.0 --device cpu --threads 1",
        program.display()
    );
    let launch = Launch::new("verify").on_cpu(ranks).args(["--model", MODEL, "--revision", COMMIT]);
    let launch = launch.option("--delegate", stock).option("--records", rig.path("records.json"));
    hub.serving(with_library(launch))
}

#[test]
fn a_pass_covers_heartbeats_and_no_other_quantisation_or_library() {
    let (rig, hub) = (rig(), two_commits());
    let comparison = verify(&rig, &hub, 1).args(NF4).json()["comparisons"][0].take();
    let conditions = &comparison["conditions"];
    assert_eq!(conditions["dtype"], "float32 with nf4 computed in bfloat16");
    assert!(conditions["libtorch"].as_str().unwrap().contains("bitsandbytes 0.50.2 ("));

    let (launch, mut worker) = rig.start(hub.serving(with_library(rig.delegating("inference"))));
    let native = run(&rig, &mut worker, "native", &heartbeat(json!({})), COMMIT).unwrap();
    for (id, task) in [
        ("plain", task("One", json!({}))),
        ("double", heartbeat(json!({"bnb_4bit_use_double_quant": true}))),
        ("int8", heartbeat(json!({"load_in_4bit": false, "load_in_8bit": true}))),
        ("stored", heartbeat(json!({"bnb_4bit_quant_storage": "bfloat16"}))),
    ] {
        let result = run(&rig, &mut worker, id, &task, COMMIT).unwrap();
        assert!(id != "stored" || result == native);
    }
    assert_eq!(rig.delegated(), ["plain", "double", "int8", "stored"]);
    stop(launch);

    fs::create_dir(rig.path("empty")).unwrap();
    let launch = rig.delegating("inference").env(VARIABLE, rig.path("empty"));
    let (launch, mut worker) = rig.start(hub.serving(launch));
    let _stock_lacks_it_too = run(&rig, &mut worker, "missing", &heartbeat(json!({})), COMMIT);
    assert_eq!(rig.delegated().last().unwrap(), "missing");
    assert!(stop(launch).contains("bitsandbytes"));
}

#[test]
fn a_pass_without_quantisation_covers_no_quantised_task_and_outlasts_a_pass_with_it() {
    let (rig, hub) = (rig(), two_commits());
    let records = || serde_json::from_str::<Value>(&rig.read("records.json")).unwrap();
    verify(&rig, &hub, 1).succeeds();
    let earlier = records();

    let (launch, mut worker) = rig.start(hub.serving(with_library(rig.delegating("inference"))));
    let quantised = heartbeat(json!({"load_in_4bit": false, "load_in_8bit": true}));
    let mut plain = quantised.clone();
    plain["quantization_config"] = Value::Null;
    run(&rig, &mut worker, "plain", &plain, COMMIT).unwrap();
    run(&rig, &mut worker, "nf4", &heartbeat(json!({})), COMMIT).unwrap();
    let delegated = run(&rig, &mut worker, "int8", &quantised, COMMIT).unwrap();

    verify(&rig, &hub, 1).args(["--bitsandbytes", "int8"]).succeeds();
    assert_eq!(run(&rig, &mut worker, "verified", &quantised, COMMIT).unwrap(), delegated);
    assert_eq!(rig.delegated(), ["nf4", "int8"]);
    assert_eq!(
        (&records()["version"], &records()["passes"][0]),
        (&json!(1), &earlier["passes"][0])
    );
    stop(launch);
}

#[test]
fn nothing_passes_where_stock_would_try_tensor_parallel() {
    let (rig, hub) = (rig(), two_commits());
    let finished = verify(&rig, &hub, 2).args(NF4).env("GPT_EXECUTOR", "tensor_parallel").finish();
    assert!(!finished.status.success() && !rig.read("records.json").contains("nf4"));
    assert!(
        finished.stdout.contains("quantised task under tensor parallel"),
        "{}",
        finished.stdout
    );
}
