//! `run`, `image` and `plan`.

use std::fs;

use crynux_tests::{Launch, Tiny, chat_task};
use serde_json::{Value, json};

use super::rig::{files, model, painted, pngs, run, task};

#[test]
fn image_draws_what_the_same_task_draws() {
    let (folder, sd15) = (tempfile::tempdir().unwrap(), model("sd15"));
    let printed = (Launch::new("image").on_cpu(2).option("--model", &sd15))
        .args(["--prompt", "a red cat", "--size", "64x40", "--steps", "2", "--images", "2"])
        .args(["--seed", "7", "--guidance", "5", "--scheduler", "dpm-solver"])
        .option("--output", folder.path().join("cat.png"))
        .succeeds();
    assert_eq!(files(folder.path()), ["cat-0.png", "cat-1.png"]);
    let drawn: Vec<_> = printed.lines().map(|path| fs::read(path).unwrap()).collect();
    assert!(drawn == painted(&task(&sd15, json!({}))) && drawn[0] != drawn[1]);
}

#[test]
fn tasks_of_both_kinds_alternate_in_one_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let llama = Tiny::get().model("llama");
    let text = chat_task(llama.to_str().unwrap(), "Hello", json!({"max_new_tokens": 4}));
    fs::write(path("text"), text.to_string()).unwrap();
    fs::write(path("image"), task(&model("sdxl"), json!({})).to_string()).unwrap();
    let launch = Launch::run_on_cpu(2).option("--output-dir", path("out"));
    (["image", "text", "image", "text"].iter())
        .fold(launch, |launch, name| launch.option("--task", path(name)))
        .option("--report", path("report"))
        .succeeds();
    assert!(pngs(&path("out/0")).len() == 2 && pngs(&path("out/0")) == pngs(&path("out/2")));
    assert_eq!(fs::read(path("out/1/0.json")).unwrap(), fs::read(path("out/3/0.json")).unwrap());
    let report: Value = serde_json::from_slice(&fs::read(path("report")).unwrap()).unwrap();
    assert_eq!([&report["images"], &report["tasks"][1]["images"]], [&json!(2), &Value::Null]);
}

#[test]
fn a_failure_names_its_cause_and_leaves_no_image() {
    let (folder, sd15) = (tempfile::tempdir().unwrap(), model("sd15"));
    let solver = json!({"method": "DPMSolverMultistepScheduler", "args": {"solver_order": 9}});
    for (changes, causes) in [
        (json!({"prompt": ""}), ["Task args invalid", "prompt"]),
        (json!({"controlnet": {"model": "a/b"}}), ["Task execution error", "controlnet"]),
        (json!({"scheduler": solver}), ["Task execution error", "solver_order"]),
        (json!({"lora": {"model": "owner/absent"}}), ["Task model not downloaded", "absent"]),
        (json!({"vae": model("vae-nan")}), ["Task execution error", "not finite"]),
    ] {
        fs::write(folder.path().join("0.png"), "from an earlier run").unwrap();
        run(&task(&sd15, changes), folder.path()).arg("--offline").fails_with(&causes);
        assert!(files(folder.path()).is_empty());
    }
}

#[test]
fn what_a_task_does_not_use_is_named_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("7.png"), "the user's").unwrap();
    let mut task = task(&model("sd15"), json!({"negative": "fog"}));
    task["task_config"]["width"] = 64.into();
    let run = run(&task, folder.path()).finish();
    assert!(run.status.success(), "{run:?}");
    for words in ["7.png is not this task's", "negative has no", "task_config.width has no"] {
        assert!(run.stderr.contains(words), "{}", run.stderr);
    }
    assert_eq!(fs::read(folder.path().join("7.png")).unwrap(), b"the user's");
}

#[test]
fn the_latents_of_every_image_are_kept() {
    let folder = tempfile::tempdir().unwrap();
    let latents = folder.path().join("latents");
    run(&task(&model("sd15"), json!({})), folder.path()).option("--latents", &latents).succeeds();
    assert_eq!(latents.metadata().unwrap().len(), 2 * 4 * 5 * 8 * 4);
}

#[test]
fn a_plan_gives_copies_or_a_split() {
    let plan = || Launch::new("plan").on_cpu(2).option("--model", model("sdxl"));
    let (copies, split) = (plan().json(), plan().arg("--split-pipeline").json());
    let bytes = |plan: &Value, rank: usize| plan["ranks"][rank]["weight_bytes"].as_u64().unwrap();
    assert_eq!(copies["mode"], "device_map");
    assert_eq!(bytes(&copies, 0), bytes(&copies, 1));
    assert_eq!(bytes(&copies, 0), bytes(&split, 0) + bytes(&split, 1));
    assert!(plan().succeeds().contains(copies["units"][0].as_str().unwrap()));
}
