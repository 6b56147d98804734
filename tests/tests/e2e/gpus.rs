//! `gpus` selects cards from another machine's list as a Crynux node would.

use std::fs;

use crynux_tests::{Launch, windows_text};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

const LIST: &str = "\
index, uuid, name, utilization.gpu [%], memory.used [MiB], memory.total [MiB]
0, GPU-aaaa, NVIDIA GeForce RTX 3060, 4 %, 600 MiB, 12288 MiB
1, GPU-bbbb, NVIDIA GeForce RTX 4090, 0 %, 1 MiB, 24564 MiB
2, GPU-cccc, NVIDIA GeForce RTX 4090, 0 %, 1 MiB, 24564 MiB
";

fn selection(list: &str, platform: &str) -> Value {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, list).unwrap();
    Launch::new("gpus").option("--gpus-from", file.path()).option("--platform", platform).json()
}

fn cards(list: &Value) -> Value {
    let cards = list.as_array().unwrap().iter();
    cards.map(|card| json!([card["index"], card["uuid"], card["name"]])).collect()
}

#[test]
fn the_largest_group_is_selected() {
    let gpus = selection(LIST, "linux");
    assert_eq!(gpus["name"], "2x NVIDIA GeForce RTX 4090 TP");
    assert_eq!(gpus["vram_mib"], 2 * 24564);
    let name = "NVIDIA GeForce RTX 4090";
    assert_eq!(cards(&gpus["selected"]), json!([[1, "GPU-bbbb", name], [2, "GPU-cccc", name]]));
    assert_eq!(cards(&gpus["ignored"]), json!([[0, "GPU-aaaa", "NVIDIA GeForce RTX 3060"]]));
}

#[test]
fn windows_has_no_tensor_parallel() {
    assert_eq!(selection(LIST, "windows")["name"], "2x NVIDIA GeForce RTX 4090");
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    assert_eq!(selection(&windows_text(LIST), "linux"), selection(LIST, "linux"));
}
