//! The download role, against a hub that knows its model only by a name with capitals.

use std::fs;

use crynux_tests::DISTILGPT2;
use serde_json::json;

use super::rig::{NOT_DOWNLOADED, Rig, SHORT_RESULT, SNAPSHOT, files, short_task, stop, verdicts};
use super::web::{Answer, Web};

const PUBLISHED: &str = "DistilBERT/DistilGPT2";

fn hub(path: &str) -> Answer {
    if path.contains(DISTILGPT2) {
        return (format!("307 Moved\r\nlocation: {}", path.replace(DISTILGPT2, PUBLISHED)), vec![]);
    }
    if path.starts_with(&format!("/api/models/{PUBLISHED}/")) {
        let files = files(&SNAPSHOT).into_iter().chain(["pytorch_model.bin".into()]);
        let siblings: Vec<_> = files.map(|name| json!({"rfilename": name})).collect();
        let listing = json!({"sha": "a".repeat(40), "siblings": siblings});
        return ("200 OK".into(), listing.to_string().into());
    }
    let file = SNAPSHOT.join(path.rsplit('/').next().unwrap());
    match fs::read_link(&file) {
        Ok(blob) if path.starts_with(&format!("/{PUBLISHED}/resolve/")) => {
            (format!("200 OK\r\netag: {:?}", blob.file_name().unwrap()), fs::read(file).unwrap())
        }
        _ => ("404 Not Found".into(), vec![]),
    }
}

#[test]
fn a_lowercased_model_is_downloaded_by_one_role_and_run_by_the_other() {
    let (hub, downloads, inference) = (Web::start(hub), Rig::new(), Rig::new());
    let start = |rig: &Rig, role| {
        let launch = rig.alone(role).env("HF_ENDPOINT", format!("http://{}", hub.address));
        let launch = launch.env("HF_HUB_OFFLINE", "").env("CRYNUX_LAUNCH_OFFLINE", "");
        rig.start(launch.env("cw_data_dir__models__huggingface", downloads.path("cache")))
    };
    let (running, mut runner) = start(&inference, "inference");
    assert_eq!(verdicts(&inference.run(&mut runner, "early", &short_task())), [NOT_DOWNLOADED]);
    assert!(hub.requests().is_empty());

    let (downloading, mut downloader) = start(&downloads, "download");
    assert_eq!(downloader.hello["role"], "download");
    downloader.send_download("absent", 1, "owner/absent");
    downloader.send_download("present", 1, DISTILGPT2);
    assert!(downloader.outcome("absent").unwrap_err().contains("owner/absent"));
    assert_eq!(downloader.outcome("present"), Ok(()));
    assert!(downloads.path("cache/models--distilbert--distilgpt2/refs/main").exists());

    let requests = hub.requests();
    assert_eq!(inference.run(&mut runner, "late", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    assert_eq!(hub.requests(), requests);
    stop(running);
    stop(downloading);
    assert!(downloads.relay.requests().is_empty());
}

#[test]
fn the_delegate_gets_other_downloads_and_those_that_we_fail() {
    let (hub, rig) = (Web::start(hub), Rig::new());
    let launch = rig.delegating("download").env("HF_ENDPOINT", format!("http://{}", hub.address));
    let (launch, mut worker) =
        rig.start(launch.env("cw_data_dir__models__huggingface", rig.path("cache")));
    worker.send_download("image-model", 0, "owner/diffusion");
    assert_eq!(worker.outcome("image-model"), Ok(()));
    assert!(hub.requests().is_empty());
    worker.send_download("absent", 1, "owner/absent");
    assert_eq!(worker.outcome("absent"), Ok(()));
    assert_eq!(rig.read("journal"), "started\ntask image-model\ntask absent\n");
    assert!(stop(launch).contains("\"absent\" goes to the delegate: it failed here"));
}
