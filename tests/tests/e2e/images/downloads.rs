//! Pipelines and LoRAs that come from a hub or a web address.

use std::fs;

use crynux_tests::Launch;
use crynux_tests::stand_in_node::Worker;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::node::generate;
use super::rig::{generated, model, pngs, run, task};
use crate::node::rig::{NOT_DOWNLOADED, Rig, stop, verdicts};
use crate::node::web::Web;
use crate::tiny_hub::{TinyHub, tree};

const SD15: &str = "diffusion/sd15";
const LORA_FILE: &str = "pytorch_lora_weights.safetensors";

fn weights(name: &str, is_half: bool) -> Vec<String> {
    let is_wanted = |it: &String| it.ends_with(".safetensors") && it.contains(".fp16.") == is_half;
    tree(&model(name)).into_iter().filter(is_wanted).collect()
}

fn in_half(name: impl serde::Serialize, changes: Value) -> Value {
    let mut task = task("unused".as_ref(), changes);
    task["base_model"] = json!({"name": name, "variant": "fp16"});
    task
}

fn download(worker: &mut Worker, id: &str, kind: &str, variant: Value) -> Result<(), String> {
    worker.send_download_of(kind, 0, json!({"id": id, "type": kind, "variant": variant}));
    worker.outcome(kind)
}

#[test]
fn a_variant_is_downloaded_alone_and_runs_offline() {
    for name in ["sd15", "sdxl"] {
        let (hub, id) = (TinyHub::start(), format!("diffusion/{name}"));
        hub.serving(Launch::new("plan").on_cpu(1).option("--model", &id)).succeeds();
        assert_eq!(hub.sent(".safetensors"), [""; 0]);
        let printed = hub.serving(Launch::new("download").args([&id, "--variant", "fp16"]));
        assert_eq!(printed.succeeds().trim_end(), hub.snapshot(&id).to_str().unwrap());
        assert_eq!(hub.sent(".safetensors"), weights(name, true));

        let (requests, folder) = (hub.web.requests(), tempfile::tempdir().unwrap());
        hub.serving(run(&in_half(&id, json!({})), folder.path())).succeeds();
        assert!(pngs(folder.path()) == generated(&in_half(model(name), json!({}))));
        let plain = || hub.serving(run(&task(id.as_ref(), json!({})), folder.path()));
        plain().arg("--offline").fails_with(&[NOT_DOWNLOADED, "only its fp16 variant"]);
        assert_eq!(hub.web.requests(), requests);

        plain().succeeds();
        assert!(pngs(folder.path()) == generated(&task(&model(name), json!({}))));
        assert_eq!(hub.sent("model.safetensors"), weights(name, false));
    }
}

#[test]
fn a_variant_that_no_network_has_is_warned_of() {
    let hub = TinyHub::start();
    let said = |variant| {
        let finished =
            hub.serving(Launch::new("download").args([SD15, "--variant", variant])).finish();
        assert!(finished.status.success(), "{finished:?}");
        finished.stderr
    };
    assert!(said("fp61").contains("has no variant \"fp61\""));
    assert_eq!(hub.sent(".safetensors"), weights("sd15", false));
    assert!(!said("fp16").contains("has no variant"));
}

#[test]
fn what_one_role_downloads_the_other_runs() {
    let (hub, downloads, inference) = (TinyHub::start(), Rig::new(), Rig::new());
    let (running, mut worker) = inference.start(hub.serving(inference.alone("inference")));
    let (downloading, mut downloader) = downloads.start(hub.serving(downloads.alone("download")));
    let lora = "diffusion/sd15-kohya";
    let adapted = in_half(SD15, json!({"lora": {"model": lora}}));

    download(&mut downloader, SD15, "base", json!("fp16")).unwrap();
    assert_eq!(hub.sent(".safetensors"), weights("sd15", true));
    let requests = hub.web.requests();
    assert_eq!(verdicts(&generate(&inference, &mut worker, "early", &adapted)), [NOT_DOWNLOADED]);
    assert_eq!(hub.web.requests(), requests);

    download(&mut downloader, lora, "lora", Value::Null).unwrap();
    let expected =
        generated(&in_half(model("sd15"), json!({"lora": {"model": model("sd15-kohya")}})));
    assert!(generate(&inference, &mut worker, "late", &adapted) == Ok(expected));
    stop(running);
    stop(downloading);
}

#[test]
fn a_lora_at_a_web_address_is_left_to_the_stock_worker_to_fetch() {
    let (hub, site, sd15) = (TinyHub::start(), Web::agreeable(), model("sd15"));
    let address = format!("http://{}/Style.safetensors?type=Model", site.address);
    let adapted = task(&sd15, json!({"lora": {"model": address, "weight_file_name": "unused"}}));
    let folder = tempfile::tempdir().unwrap();
    hub.serving(run(&adapted, folder.path())).fails_with(&[NOT_DOWNLOADED, "web address"]);

    let rig = Rig::new();
    let (launch, mut worker) = rig.start(hub.serving(rig.alone("download")));
    let refusal = download(&mut worker, &address, "lora", Value::Null).unwrap_err();
    assert!(refusal.contains("web address"), "{refusal}");
    stop(launch);
    let (launch, mut worker) = rig.start(hub.serving(rig.delegating("download")));
    download(&mut worker, &address, "lora", Value::Null).unwrap();
    stop(launch);
    assert_eq!(rig.read("journal"), "started\ntask lora\n");

    let saved =
        hub.cache().with_file_name("external").join(format!("{:x}", Sha256::digest(&address)));
    fs::create_dir_all(&saved).unwrap();
    fs::copy(model("sd15-peft").join(LORA_FILE), saved.join("model.safetensors")).unwrap();
    let (launch, mut worker) = rig.start(hub.serving(rig.alone("inference")));
    let expected = generated(&task(&sd15, json!({"lora": {"model": model("sd15-peft")}})));
    assert!(expected != generated(&task(&sd15, json!({}))));
    assert!(generate(&rig, &mut worker, "saved", &adapted) == Ok(expected));
    stop(launch);
    assert!(site.requests().is_empty() && hub.web.requests().is_empty());
}
