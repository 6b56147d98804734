//! A node's share of native tasks.

use crynux_tests::{Served, chat_task};
use serde_json::json;

use super::HOSTILE;
use super::browser::Browser;
use crate::node::rig::{Rig, copy_endless, stop, wait_for_log};

#[test]
#[ignore = "needs Chromium"]
fn a_nodes_page_says_what_runs_natively_and_what_keeps_the_rest() {
    let rig = Rig::new();
    copy_endless("llama", &rig.path("model"));
    let mut served = Served::start(rig.self_verifying(1000));
    let mut worker = rig.node.accept(&mut served.launch);
    let mut task = chat_task("model", "Hello", json!({"max_new_tokens": 4}));
    rig.run(&mut worker, "delegated", &task.to_string()).unwrap();
    wait_for_log(&mut served.launch, "agrees with the stock worker", 1);
    rig.run(&mut worker, "repeated", &task.to_string()).unwrap();
    task[HOSTILE] = 1.into();
    rig.run(&mut worker, "unknown", &task.to_string()).unwrap();

    let mut browser = Browser::start();
    browser.open(&served.url);
    for words in [
        "1 of the last 3 tasks ran natively (33%)",
        "1 task This model has not passed verification",
        "1 task The key <img src=x",
        "4 of 1,000 tokens agree, 0 tasks kept",
    ] {
        browser.wait_for("#routing", words);
    }
    browser.assert_no_markup();
    browser.assert_fits_every_screen();
    stop(served.launch);
}
