//! The chat against `serve`, with a real language model and with an image pipeline.

use crynux_tests::{Launch, SMOLLM2, Served, fetch};
use serde_json::json;

use super::browser::Browser;
use crate::images::rig::small;

#[test]
#[ignore = "needs Chromium"]
fn a_real_model_answers_and_its_heads_are_drawn() {
    let mut browser = Browser::start();
    fetch(SMOLLM2);
    let served = Served::start(
        (Launch::new("serve").on_cpu(3).option("--model", SMOLLM2))
            .option("--mode", "tensor-parallel")
            .option("--speculate", "3")
            .option("--max-output-tokens", "16"),
    );
    browser.open(&served.url);
    browser.wait_for("#state", "Serving");
    browser.on("#temperature", "it.value = 0");
    browser.say("What is the capital of France?");
    browser.wait_for(".outcome", "8 tokens in");
    assert_eq!(browser.text(".answer"), "The capital of France is Paris.");
    // Only the history says what is being asked.
    browser.say("And of Italy?");
    browser.wait_for(".turn + .turn .outcome", "tokens in");
    assert_eq!(browser.text(".turn + .turn .answer"), "The capital of Italy is Rome.");
    browser.wait_for("#tasks", "Succeeded");
    assert_eq!(browser.text("#plan h3"), SMOLLM2);
    // Both answers take words from their prompts.
    let status = served.get("/status").json();
    let [accepted, drafted] = ["accepted", "drafted"].map(|it| &status[format!("{it}_tokens")]);
    let share = (100.0 * accepted.as_f64().unwrap() / drafted.as_f64().unwrap()).round();
    let counts = format!("{accepted} of {drafted} drafted tokens accepted ({share}%)");
    browser.wait_for("#drafts", &counts);
    let bands = "[...it.children].map(({style}) => [parseInt(style.top), style.width])";
    assert_eq!(browser.on(".grid", bands), json!([[0, "100%"], [33, "100%"], [66, "100%"]]));
}

#[test]
#[ignore = "needs Chromium"]
fn a_pipeline_draws_and_its_copies_are_shown() {
    let mut browser = Browser::start();
    let model = small("sd15");
    let served = Served::start(Launch::new("serve").on_cpu(2).option("--model", model.path()));
    browser.open(&served.url);
    browser.wait_for("#state", "Serving");
    browser.say("a red cat");
    browser.wait_for(".outcome", "64×64 from seed");
    browser.wait_for("#tasks", "Succeeded");
    assert_eq!(browser.on(".answer img", "it.naturalWidth"), 64);
    let bands = "[...it.children].map(({style}) => [parseInt(style.top), style.width])";
    assert_eq!(browser.on(".grid", bands), json!([[0, "100%"], [50, "100%"]]));
    browser.assert_fits_every_screen();
}
