//! A long prompt runs a chunk at a time, so it can share the ranks and can be cancelled.

use crynux_tests::{Launch, Served};
use serde_json::{Value, json};

use super::rig::*;
use crate::scaling::trace::slices;
use crate::stand_ins::wait_until;

fn in_chunks_of_a_page() -> Launch {
    launch("llama", 1).args(["--chunk-tokens", "64", "--step-timeout", "600"])
}

/// Its prompt has eight chunks.
fn long_prompt(is_streamed: bool) -> Value {
    let messages = json!([{"role": "user", "content": "Why? ".repeat(96)}]);
    chat(json!({"messages": messages, "max_tokens": 1, "logprobs": true, "stream": is_streamed}))
}

#[test]
fn a_stream_gets_a_token_between_any_two_chunks_of_a_long_prompt() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.json");
    let mut served = Served::start(in_chunks_of_a_page().option("--trace", &trace));
    let requests = [chat(json!({"stream": true})), long_prompt(true)];
    let replies = while_frozen(&mut served, |served| requests.map(|it| served.post(CHAT, &it)));
    let [stream, _] = replies.map(|reply| joined(&reply.events(), 0));
    assert_eq!(stream, content(&answer(&serve("llama"), CHAT, &chat(json!({})))));

    served.launch.process().signal(libc::SIGTERM);
    served.launch.finish();
    let letter = |step: &Value| match step["name"].as_str()? {
        "prefill" => Some('P'),
        "decode" => Some('D'),
        _ => None,
    };
    let steps: String = slices(&trace, 0).iter().filter_map(letter).collect();
    // The first is the stream's own prefill.
    assert!(steps.matches('P').count() == 1 + 8 && !steps[1..].contains("PP"), "{steps}");
}

#[test]
fn a_prefill_stops_at_the_next_chunk_when_its_client_leaves() {
    let mut served = Served::start(in_chunks_of_a_page());
    while_frozen(&mut served, |served| {
        let reply = served.post(CHAT, &long_prompt(true));
        // Two chunks are sent before the first has to finish.
        wait_until(|| kv_cache_tokens(served, "in_use") == Some(128));
        drop(reply);
        wait_until(|| kv_cache_tokens(served, "in_use") == Some(0));
    });
    // What was computed is cached, so the hit shows how far the prefill got.
    let again = answer(&served, CHAT, &long_prompt(false));
    assert_eq!(cached_tokens(&again), 128);
    assert_eq!(again["choices"], answer(&serve("llama"), CHAT, &long_prompt(false))["choices"]);
}
