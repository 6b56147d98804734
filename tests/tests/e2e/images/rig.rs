use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crynux_tests::{Launch, Tiny};
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn model(name: &str) -> PathBuf {
    Tiny::made_by("diffusion").model(name)
}

/// The same pipeline, but that it claims to be trained on 64×64.
pub fn small(name: &str) -> TempDir {
    let (original, copy) = (model(name), tempfile::tempdir().unwrap());
    fs::create_dir(copy.path().join("unet")).unwrap();
    for folder in ["", "unet"] {
        for entry in files(&original.join(folder)).iter().filter(|name| *name != "unet") {
            let name = Path::new(folder).join(entry);
            symlink(original.join(&name), copy.path().join(name)).unwrap();
        }
    }
    let path = copy.path().join("unet/config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["sample_size"] = 8.into();
    fs::remove_file(&path).unwrap();
    fs::write(path, config.to_string()).unwrap();
    copy
}

/// Two small images in two steps, with some fields changed.
pub fn task(model: &Path, changes: Value) -> Value {
    let config =
        json!({"image_width": 64, "image_height": 40, "steps": 2, "num_images": 2, "seed": 7});
    with(json!({"base_model": model, "prompt": "a red cat", "task_config": config}), changes)
}

pub fn with(mut object: Value, changes: Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    object
}

/// What `run` makes of a task.
pub fn generated(task: &Value) -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    run(task, folder.path()).succeeds();
    pngs(folder.path())
}

pub fn run(task: &Value, folder: &Path) -> Launch {
    Launch::run_on_cpu(1)
        .args(["--task", "-"])
        .option("--output-dir", folder)
        .stdin(task.to_string())
}

pub fn files(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

/// A node hashes what it finds in the folder, so nothing else may be there.
pub fn pngs(folder: &Path) -> Vec<Vec<u8>> {
    let read = |index| fs::read(folder.join(format!("{index}.png"))).unwrap();
    (0..files(folder).len()).map(read).collect()
}
