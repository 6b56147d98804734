//! Cards that a stand-in for NVML describes, behind an API key.

use std::fs;

use crynux_tests::stand_in_node::Node;
use crynux_tests::{Launch, Reply, Served, build_library};
use serde_json::json;

use super::browser::Browser;

fn cards(state: &str, sensors: &str) -> String {
    format!(
        "card GPU-aaaa ok 12288 12000 <b>RTX 3060\n\
         card GPU-bbbb ok 24576 4096 RTX 4090\nsensors GPU-bbbb {sensors}\n\
         card GPU-cccc {state} 24576 24576 RTX 4090\n"
    )
}

#[test]
#[ignore = "needs Chromium"]
fn cards_are_shown_live_to_whoever_has_the_key() {
    let mut browser = Browser::start();
    let (folder, node) = (tempfile::tempdir().unwrap(), Node::listen());
    let path = |name| folder.path().join(name);
    let set_cards = |script: String| {
        fs::write(path("draft"), script).unwrap();
        fs::rename(path("draft"), path("cards")).unwrap();
    };
    build_library("nvml_stub.c", &path("libnvidia-ml.so.1"));
    set_cards(cards("ok", "97 71"));
    let mut served = Served::start(
        (Launch::new("node").arg("--unverified").option("--api-key", "sesame"))
            .env("LD_LIBRARY_PATH", folder.path())
            .env("NVML_STUB_SCRIPT", path("cards"))
            .env("cw_worker_role", "inference")
            .env("cw_node_url", node.url())
            .env("cw_pid_file", path("pid"))
            .env("GPT_EXECUTOR", "classic"),
    );
    let _worker = node.accept(&mut served.launch);

    browser.open(&served.url);
    browser.wait_for("#key-hint", "asks for the key");
    assert_eq!(browser.text("#key-error"), "");
    let colour = "getComputedStyle(it).borderColor";
    let usual = browser.on("#key", colour);
    browser.type_into("#key", "sésame");
    browser.press_enter(false);
    browser.wait_for("#key-error", "That key is wrong");
    assert_ne!(browser.on("#key", colour), usual);
    assert_eq!((browser.text("#dashboard"), browser.focused_id()), (String::new(), json!("key")));
    browser.type_into("#key", "sesame");
    assert_eq!((browser.text("#key-error"), browser.on("#key", colour)), (String::new(), usual));
    browser.press_enter(false);
    browser.wait_for("#summary", "48 GB of VRAM · the Crynux network sees “2x RTX 4090+");
    assert_eq!(browser.text("#unlock"), "");
    browser.wait_for(".device", "Memory 20.0 of 24.0 GiB Load 97% Temp. 71 °C");
    browser.wait_for(".ignored", "<b>RTX 3060");
    browser.wait_for(".ignored", "Another model, with 1 card against 2");
    browser.assert_no_markup();
    browser.assert_fits_every_screen();
    let backgrounds = ["light", "dark"].map(|scheme| {
        browser.prefer(scheme);
        browser.on("body", "getComputedStyle(it).backgroundColor")
    });
    assert_ne!(backgrounds[0], backgrounds[1]);

    set_cards(cards("lost", "3 40"));
    browser.wait_for(".device", "Load 3% Temp. 40 °C");
    browser.wait_for("#devices", "fallen off the bus");
    assert_eq!(served.get("/metrics").status, 401);
    let metrics = Reply::from(served.send("GET /metrics", &["Authorization: Bearer sesame"], b""));
    let metrics = metrics.text();
    for sample in [
        r#"gpu_temperature_celsius{gpu="1",uuid="GPU-bbbb",name="RTX 4090"} 40"#,
        r#"gpu_answering{gpu="2",uuid="GPU-cccc",name="RTX 4090"} 0"#,
        r#"gpu_selected{gpu="0",uuid="GPU-aaaa",name="<b>RTX 3060"} 0"#,
    ] {
        assert!(metrics.contains(sample), "no {sample}: {metrics}");
    }

    // The page goes on answering.
    set_cards(cards("block", "3 40"));
    browser.wait_for("#devices", "the NVIDIA driver did not answer");
    assert_eq!(browser.text("#state"), "Idle");
}
