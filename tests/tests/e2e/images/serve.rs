//! `/v1/images/generations`.

use std::time::Duration;

use crynux_launch::text::vision_input::{DecodeMode, ImageFile};
use crynux_tests::{Launch, Served, Tiny, holds_within};
use serde_json::{Value, json};

use super::rig::{generated, model, task, with};

const IMAGES: &str = "/v1/images/generations";
const CHAT: &str = "/v1/chat/completions";

fn serve(ranks: usize) -> Served {
    let launch = Launch::new("serve").on_cpu(ranks).option("--model", model("sd15"));
    Served::start(launch.option("--model", Tiny::get().model("llama")))
}

/// The same as [`task`].
fn request(changes: Value) -> Value {
    let request = json!({
        "prompt": "a red cat", "size": "64x40", "steps": 2, "n": 2, "seed": 7,
        "guidance_scale": 5, "scheduler": "dpm-solver", "response_format": "b64_json",
    });
    with(request, changes)
}

fn chat() -> Value {
    json!({"messages": [{"role": "user", "content": "Hello"}], "seed": 1, "max_tokens": 4})
}

#[test]
fn it_answers_with_the_task_s_images_or_refuses_by_name() {
    let served = serve(1);
    let answer = served.post(IMAGES, &request(json!({}))).json();
    let data = answer["data"].as_array().unwrap_or_else(|| panic!("{answer}"));
    let encoded = |png| Value::from(ImageFile::open(png, DecodeMode::Stock).unwrap().to_base64());
    let expected: Vec<_> =
        generated(&task(&model("sd15"), json!({}))).into_iter().map(encoded).collect();
    assert!(data.iter().map(|image| &image["b64_json"]).eq(&expected));

    for (name, value) in [
        ("response_format", json!("url")),
        ("quality", json!("hd")),
        ("style", json!("vivid")),
        ("stream", json!(true)),
        ("size", json!("8192x8192")),
        ("n", json!(11)),
        ("prompt", json!("")),
        ("model", json!(Tiny::get().model("llama"))),
    ] {
        let reply = served.post(IMAGES, &request(json!({name: value})));
        assert_eq!((reply.status, &reply.json()["error"]["param"]), (400, &json!(name)));
    }
    let reply = served.post(CHAT, &with(chat(), json!({"model": model("sd15")})));
    assert!(reply.status == 400 && reply.text().contains(IMAGES));
}

#[test]
fn a_client_that_leaves_cancels_its_images() {
    let served = serve(1);
    let endless = request(json!({"size": "512x512", "steps": 100, "n": 10})).to_string();
    let client = served.send(&format!("POST {IMAGES}"), &[], endless.as_bytes());
    let counts = |key: &str| {
        let is_one = || served.get("/status").json()["tasks"][key] == 1;
        holds_within(Duration::from_secs(120), Duration::from_millis(20), is_one)
    };
    assert!(counts("in_flight"));
    drop(client);
    assert!(counts("cancelled"));
    assert_eq!(served.post(IMAGES, &request(json!({}))).status, 200);
}

#[test]
fn text_and_images_alternate_without_the_ranks_growing() {
    const ROUNDS: u64 = 8;
    let served = serve(2);
    let alternate = |rounds| {
        for _ in 0..rounds {
            assert_eq!(served.post(CHAT, &chat()).status, 200);
            assert_eq!(served.post(IMAGES, &request(json!({}))).status, 200);
        }
        served.ranks().into_iter().map(|rank| (rank, rank.footprint())).collect::<Vec<_>>()
    };
    let first = alternate(3);
    let weights =
        served.get("/status").json()["plan"]["ranks"][0]["weight_bytes"].as_u64().unwrap();
    assert_eq!(first.len(), 2);
    // One reading may catch a task's scratch before its release. A leak shows in every stretch.
    let mut readings = vec![first];
    for _ in 0..4 {
        let after = alternate(ROUNDS);
        let mut ranks = readings.last().unwrap().iter().zip(&after);
        let is_flat = ranks.all(|((rank, before), (same, after))| {
            assert_eq!((rank, before.descriptors), (same, after.descriptors));
            // Half of what keeping each round's pipeline would add.
            after.memory_bytes < before.memory_bytes + ROUNDS * weights / 2
        });
        if is_flat {
            return;
        }
        readings.push(after);
    }
    panic!("the ranks keep growing, with {weights} bytes of weights: {readings:?}");
}
