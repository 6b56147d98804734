//! `run`, `image` and `plan`.

use std::fs;
use std::path::Path;

use crynux_tests::{Launch, Tiny, chat_task};
use serde_json::{Value, json};

use super::rig::{files, generated, model, pngs, run, task};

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
    assert!(drawn == generated(&task(&sd15, json!({}))) && drawn[0] != drawn[1]);
}

fn image_in(folder: &Path) -> Launch {
    let launch = Launch::new("image").on_cpu(1).option("--model", model("sd15")).within(folder);
    launch.args(["--size", "64x40", "--steps", "2"])
}

#[test]
fn without_an_output_image_takes_the_next_free_name() {
    let folder = tempfile::tempdir().unwrap();
    let image = |prompt| image_in(folder.path()).option("--prompt", prompt);
    let read = |name: &str| fs::read(folder.path().join(name.trim_end())).unwrap();
    assert_eq!(image("a cat").succeeds(), "image.png\n");
    let cat = read("image.png");
    let [dog, fox] = ["a dog", "a fox"].map(|it| image(it).start()).map(|it| it.finish().stdout);
    assert_eq!(files(folder.path()), ["image-1.png", "image-2.png", "image.png"]);
    assert!(read(&dog) != read(&fox));
    assert_eq!(image("a hen").args(["--images", "2"]).succeeds(), "image-0.png\nimage-3.png\n");
    assert!(read("image.png") == cat);
}

#[test]
fn a_dash_reads_either_prompt_from_stdin() {
    let folder = tempfile::tempdir().unwrap();
    let image = |prompt, negative, stdin: &str| {
        image_in(folder.path())
            .args(["--prompt", prompt, "--negative-prompt", negative])
            .stdin(stdin)
    };
    let drawn =
        |launch: Launch| fs::read(folder.path().join(launch.succeeds().trim_end())).unwrap();
    let expected = drawn(image("a cat", "fog", ""));
    assert!(drawn(image("-", "fog", "a cat\n")) == expected);
    assert!(drawn(image("a cat", "-", "fog\n")) == expected);
    image("-", "-", "a cat").fails_with(&["only once"]);
}

#[test]
fn fewer_images_leave_no_earlier_one() {
    let (folder, sd15) = (tempfile::tempdir().unwrap(), model("sd15"));
    let drawing = |images: usize| {
        let mut task = task(&sd15, json!({}));
        task["task_config"]["num_images"] = images.into();
        task
    };
    run(&drawing(4), folder.path()).succeeds();
    fs::write(folder.path().join("2.png"), "the user's").unwrap();
    run(&drawing(1), folder.path()).succeeds();
    assert_eq!(files(folder.path()), ["0.png", "2.png"]);

    let here = |images| {
        let launch = Launch::run_on_cpu(1).within(folder.path()).args(["--task", "-"]);
        launch.stdin(drawing(images).to_string())
    };
    here(2).succeeds();
    here(3).fails_with(&["2.png", "--output-dir"]);
    here(1).succeeds();
    assert_eq!(files(folder.path()), ["0.png", "2.png"]);
    assert_eq!(fs::read(folder.path().join("2.png")).unwrap(), b"the user's");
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
fn a_failure_names_its_cause_and_changes_no_file() {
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
        assert_eq!(pngs(folder.path()), [b"from an earlier run"]);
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
