//! Pixels against diffusers', and PNGs against each other however the ranks share the work.

use std::collections::BTreeMap;
use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use crynux_tests::Launch;
use serde_json::{Value, json};

use super::fixtures;
use super::rig::{self, model, pngs, task};

/// Each task's PNGs, by its name.
type ImagesByTask = BTreeMap<&'static str, Vec<Vec<u8>>>;

/// Rounding in half precision depends on the order of operations.
const MOST_MEAN_ERROR_IN_FP16: f64 = 2.0;

fn names() -> impl Iterator<Item = &'static str> {
    fixtures().expected()["tasks"].as_array().unwrap().iter().map(|name| name.as_str().unwrap())
}

fn task_file(name: &str) -> PathBuf {
    fixtures().folder().join(format!("tasks/{name}.json"))
}

fn launch(ranks: usize, splits: bool, results: &Path) -> Launch {
    let launch = Launch::run_on_cpu(ranks).option("--output-dir", results);
    launch.args(splits.then_some("--split-pipeline"))
}

fn generate(names: &[&'static str], ranks: usize, splits: bool) -> ImagesByTask {
    let folder = tempfile::tempdir().unwrap();
    let report = folder.path().join("report.json");
    let launch = launch(ranks, splits, folder.path()).option("--report", &report);
    names.iter().fold(launch, |launch, name| launch.option("--task", task_file(name))).succeeds();
    let report: Value = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
    assert_eq!([&report["world_size"], &report["restarts"]], [ranks, 0], "{report:#}");
    let results = (0..names.len()).map(|index| pngs(&folder.path().join(index.to_string())));
    names.iter().copied().zip(results).collect()
}

fn on_one_rank() -> &'static ImagesByTask {
    static IMAGES: OnceLock<ImagesByTask> = OnceLock::new();
    IMAGES.get_or_init(|| generate(&names().collect::<Vec<_>>(), 1, false))
}

fn decode(file: &[u8]) -> ((u32, u32), Vec<u8>) {
    let mut reader = png::Decoder::new(Cursor::new(file)).read_info().unwrap();
    let mut pixels = vec![0; reader.output_buffer_size().unwrap()];
    let frame = reader.next_frame(&mut pixels).unwrap();
    assert_eq!(frame.color_type, png::ColorType::Rgb);
    ((frame.width, frame.height), pixels)
}

#[test]
fn every_pixel_is_within_one_of_diffusers() {
    let mut faults = Vec::new();
    for (name, images) in on_one_rank() {
        let task: Value = serde_json::from_slice(&fs::read(task_file(name)).unwrap()).unwrap();
        assert_eq!(task["task_config"]["num_images"], images.len(), "{name}");
        for (index, image) in images.iter().enumerate() {
            let expected = fixtures().folder().join(format!("generated/{name}/{index}.png"));
            let (size, ours) = decode(image);
            let (expected_size, theirs) = decode(&fs::read(expected).unwrap());
            assert_eq!(size, expected_size, "{name}");
            let errors = ours.iter().zip(&theirs).map(|(ours, theirs)| ours.abs_diff(*theirs));
            let most = errors.clone().max().unwrap();
            let mean = errors.map(f64::from).sum::<f64>() / ours.len() as f64;
            if if name.ends_with("fp16") { mean > MOST_MEAN_ERROR_IN_FP16 } else { most > 1 } {
                faults
                    .push(format!("{name}/{index}: off by up to {most}, and {mean:.2} on average"));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn only_a_flagged_image_is_black() {
    for (&name, images) in on_one_rank() {
        let is_black = decode(&images[0]).1.iter().all(|&level| level == 0);
        assert_eq!(is_black, name == "sd15-flagging-checked", "{name}");
    }
}

#[test]
fn the_bytes_do_not_depend_on_the_ranks() {
    let names = [
        "sd15-several",
        "sd15-sde",
        "sd15-flagging-checked",
        "sdxl-lcm",
        "sdxl-weighted",
        "sdxl-kohya",
    ];
    for (ranks, splits) in [(2, false), (3, false), (2, true), (3, true)] {
        for (name, images) in generate(&names, ranks, splits) {
            assert!(images == on_one_rank()[name], "{name} on {ranks} ranks, split: {splits}");
        }
    }
}

#[test]
fn a_rank_killed_in_mid_task_changes_no_byte() {
    let config = json!({"image_width": 64, "image_height": 64, "steps": 12, "num_images": 3});
    let scheduler = json!({"method": "EulerAncestralDiscreteScheduler"});
    let long = task(&model("sd15"), json!({"task_config": config, "scheduler": scheduler}));
    let quiet = rig::generated(&long);
    for splits in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let launch = launch(2, splits, folder.path()).option("--task", task_file("sd15-plain"));
        let mut run = launch.args(["--task", "-"]).stdin(long.to_string()).start();
        // The first task's end shows that the ranks are loaded, and their work that the second began.
        run.wait_until(|_| folder.path().join("0/0.png").exists());
        let ranks = run.descendants();
        let worked = || ranks.iter().map(|rank| rank.cpu_time()).sum::<Duration>();
        let before = worked();
        run.wait_until(|_| worked() > before + Duration::from_millis(50));
        run.process().freeze();
        ranks[0].signal(libc::SIGKILL);
        run.process().signal(libc::SIGCONT);
        let run = run.finish();
        assert!(run.status.success() && run.stderr.contains("restart 1 of"), "{}", run.stderr);
        assert!(pngs(&folder.path().join("1")) == quiet, "split: {splits}");
    }
}

#[test]
fn a_decoder_that_gives_nan_is_an_error_on_any_rank() {
    let broken = task(&model("sdxl"), json!({"vae": model("vae-nan")}));
    for splits in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let launch = launch(2, splits, folder.path()).args(["--task", "-"]);
        launch.stdin(broken.to_string()).fails_with(&["not finite"]);
        assert!(rig::files(folder.path()).is_empty());
    }
}
