//! `node` and `verify`. Our own `node --unverified` stands in for a stock worker that generates images.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crynux_tests::stand_in_node::Worker;
use crynux_tests::{Launch, launcher};
use serde_json::{Value, json};

use super::rig::{generated, model, pngs, small, task};
use crate::node::rig::{EXECUTION, INVALID, NOT_DOWNLOADED, Rig, stop, verdicts};

pub fn generate(
    rig: &Rig,
    worker: &mut Worker,
    id: &str,
    task: &Value,
) -> Result<Vec<Vec<u8>>, String> {
    worker.send_inference(id, 0, &task.to_string(), &rig.output(id));
    let (outcome, images) = (worker.outcome(id), pngs(&rig.output(id)));
    assert_eq!(images.is_empty(), outcome.is_err());
    outcome.map(|()| images)
}

/// `before` is shell text that runs ahead of the stand-in.
fn verify(rig: &Rig, model: &Path, before: &str) -> Launch {
    let stock = format!("'{}' node --unverified --device cpu --threads 1", launcher().display());
    let launch = Launch::of("env").option("--chdir", rig.path("")).arg(launcher()).arg("verify");
    (launch.on_cpu(1).option("--model", model).option("--records", rig.path("records.json")))
        .option("--delegate", format!("{before} exec {stock}"))
}

#[test]
fn alone_it_generates_or_gives_the_right_verdict() {
    let (rig, sd15) = (Rig::new(), model("sd15"));
    let (launch, mut worker) = rig.start(rig.alone("inference"));
    for (id, changes, verdict) in [
        ("invalid", json!({"scheduler": null}), INVALID),
        ("absent", json!({"base_model": "owner/absent"}), NOT_DOWNLOADED),
        ("refined", json!({"refiner": {"model": "a/b"}}), EXECUTION),
        ("not-finite", json!({"vae": model("vae-nan")}), EXECUTION),
    ] {
        assert_eq!(verdicts(&generate(&rig, &mut worker, id, &task(&sd15, changes))), [verdict]);
    }
    // Unlike a warm stock worker, it does not keep the earlier task's scheduler.
    for method in ["LCMScheduler", "EulerAncestralDiscreteScheduler"] {
        let task = task(&sd15, json!({"scheduler": {"method": method}}));
        assert!(generate(&rig, &mut worker, method, &task) == Ok(generated(&task)));
    }
    generate(&rig, &mut worker, "black", &task(&model("sd15-flagging"), json!({}))).unwrap();
    assert!(stop(launch).contains("turned every image black"));
}

#[test]
fn beside_a_delegate_it_runs_only_what_is_verified() {
    let (rig, sd15) = (Rig::new(), small("sd15"));
    let report = verify(&rig, sd15.path(), "").json();
    let trials = report["comparisons"][0]["tasks"].as_array().unwrap();
    assert!(trials.iter().all(|trial| trial["verdict"] == "same"), "{report:#}");
    assert_eq!(trials[1]["stock"]["phash"].as_array().unwrap().len(), 3);

    fs::write(
        rig.path("version"),
        report["comparisons"][0]["conditions"]["stock_version"].as_str().unwrap(),
    )
    .unwrap();
    let (launch, mut worker) = rig.start(rig.delegating("inference"));
    let covered = task(sd15.path(), json!({}));
    assert!(generate(&rig, &mut worker, "covered", &covered) == Ok(generated(&covered)));
    let karras =
        json!({"method": "DPMSolverMultistepScheduler", "args": {"use_karras_sigmas": true}});
    for (id, changes) in [
        ("argument", json!({"scheduler": karras})),
        ("lora", json!({"lora": {"model": model("sd15-peft")}})),
        ("controlnet", json!({"controlnet": {"model": "a/b"}})),
        ("long", json!({"task_config": {"steps": 51}})),
        ("large", json!({"task_config": {"image_width": 520, "image_height": 512}})),
    ] {
        generate(&rig, &mut worker, id, &task(sd15.path(), changes)).unwrap();
    }
    let log = stop(launch);
    assert_eq!(
        rig.read("journal"),
        "started\ntask argument\ntask lora\ntask controlnet\ntask long\ntask large\n",
        "{log}"
    );
}

#[test]
fn other_pictures_fail_and_black_ones_prove_nothing() {
    let rig = Rig::new();
    fs::write(rig.path("task.json"), task(Path::new("any"), json!({})).to_string()).unwrap();
    let black = verify(&rig, &model("sd15-flagging"), "").arg("task.json").finish();
    assert!(!black.status.success() && black.stdout.contains("every image is black"), "{black:?}");

    // From another folder the stand-in finds other weights under the model's name.
    fs::create_dir(rig.path("other")).unwrap();
    symlink(model("sd15"), rig.path("model")).unwrap();
    symlink(model("sdxl"), rig.path("other/model")).unwrap();
    let other = verify(&rig, Path::new("model"), "cd other;").arg("task.json").finish();
    assert!(!other.status.success() && other.stdout.contains("DIFFERENT: image"), "{other:?}");
}
