//! No way of naming a cached model gets an answer out of a damaged file.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use crynux_tests::{Launch, Tiny, chat_task, workspace};
use serde_json::json;

use crate::node::rig::{NOT_DOWNLOADED, Rig, stop};
use crate::tiny_hub::TinyHub;

const MODEL: &str = "vision/qwen3-5";
const WEIGHTS: &str = "model.safetensors";

/// The header stays valid.
fn zero_second_half(path: &Path) {
    let half = path.metadata().unwrap().len() / 2;
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(&vec![0; half as usize], half).unwrap();
}

fn download(hub: &TinyHub, model: &str) -> Launch {
    hub.serving(Launch::new("download").arg(model))
}

#[test]
fn run_repairs_a_model_named_by_id_or_by_path_and_offline_names_the_file() {
    let hub = TinyHub::start();
    let run = |model: &Path| {
        let launch = Launch::run_on_cpu(1).option("--model", model);
        hub.serving(launch.args(["--prompt", "Hi", "--max-new-tokens", "8"]))
    };
    let (expected, snapshot) = (run(MODEL.as_ref()).succeeds(), hub.snapshot(MODEL));
    for model in [MODEL.as_ref(), snapshot.as_path()] {
        zero_second_half(&snapshot.join(WEIGHTS));
        run(model).arg("--offline").fails_with(&[WEIGHTS, "damaged"]);
        let serve = Launch::new("serve").on_cpu(1).option("--model", model);
        (hub.serving(serve).args(["--offline", "--listen", "127.0.0.1:0"]))
            .fails_with(&[WEIGHTS, "damaged"]);
        assert_eq!(run(model).succeeds(), expected);
    }
    assert_eq!(hub.sent(WEIGHTS).len(), 3);
}

#[test]
fn download_repairs_a_truncated_blob_and_leaves_a_cache_that_huggingface_hub_accepts() {
    let hub = TinyHub::start();
    download(&hub, MODEL).succeeds();
    let weights = hub.snapshot(MODEL).join(WEIGHTS);
    let whole = fs::read(&weights).unwrap();
    fs::write(&weights, &whole[..whole.len() / 2]).unwrap();
    download(&hub, MODEL).arg("--offline").fails_with(&[WEIGHTS, "damaged"]);
    download(&hub, MODEL).succeeds();
    assert!(fs::read(&weights).unwrap() == whole);

    let scan = "import sys, huggingface_hub as hub; cache = hub.scan_cache_dir(sys.argv[1]); \
                print(len(cache.repos), cache.warnings)";
    let mut python = Command::new(workspace().join("scripts/python"));
    let output = python.args(["-c", scan]).arg(hub.cache()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "1 []\n", "{output:?}");
}

#[test]
fn image_repairs_a_pipeline_named_by_id_or_by_path() {
    const UNET: &str = "unet/diffusion_pytorch_model.safetensors";
    let (hub, id, folder) = (TinyHub::start(), "diffusion/sd15", tempfile::tempdir().unwrap());
    download(&hub, id).succeeds();
    let (snapshot, published) = (hub.snapshot(id), Tiny::made_by("diffusion").model("sd15"));
    for model in [id.as_ref(), snapshot.as_path()] {
        let image = || {
            let launch = Launch::new("image").on_cpu(1).option("--model", model);
            hub.serving(launch.args(["--prompt", "a", "--steps", "1"]).within(folder.path()))
        };
        zero_second_half(&snapshot.join(UNET));
        image().arg("--offline").fails_with(&[UNET, "damaged"]);
        image().succeeds();
        assert!(fs::read(snapshot.join(UNET)).unwrap() == fs::read(published.join(UNET)).unwrap());
    }
}

#[test]
fn a_node_keeps_a_damaged_model_from_its_delegate_and_a_download_task_repairs_it() {
    let (hub, inference, downloads) = (TinyHub::start(), Rig::new(), Rig::new());
    download(&hub, MODEL).succeeds();
    let weights = hub.snapshot(MODEL).join(WEIGHTS);
    let whole = fs::read(&weights).unwrap();
    zero_second_half(&weights);

    let (launch, mut worker) = inference.start(hub.serving(inference.delegating("inference")));
    let task = chat_task(MODEL, "Hi", json!({"max_new_tokens": 2})).to_string();
    let error = inference.run(&mut worker, "task", &task).unwrap_err();
    assert!(error.contains(NOT_DOWNLOADED), "{error}");
    assert!(stop(launch).contains("model.safetensors is damaged"));

    let (launch, mut worker) = downloads.start(hub.serving(downloads.alone("download")));
    worker.send_download("again", 1, MODEL);
    assert_eq!(worker.outcome("again"), Ok(()));
    stop(launch);
    assert!(fs::read(&weights).unwrap() == whole);
}
