//! Against a real `serve` of a tiny model, for which a byte is a token.

use std::fs;

use crynux_tests::{Launch, Served, Tiny};

use super::bench;
use crate::stand_ins::assert_exit;

fn serve() -> Launch {
    Launch::new("serve").on_cpu(1).option("--model", Tiny::get().model("llama"))
}

#[test]
fn chats_have_the_lengths_that_were_asked_for() {
    let served = Served::start(serve());
    let load =
        "--clients 3 --chats 4 --turns 2 --prompt-tokens 200 --turn-tokens 30 --new-tokens 20";
    let report = bench(&served.url, load).json();
    let count = |key| report.pointer(key).unwrap().as_u64().unwrap();
    assert_eq!(["/requests", "/output_tokens", "/failed"].map(count), [8, 160, 0]);
    // A word has five tokens.
    let first = count("/first_turns/prompt_tokens");
    assert!(first.abs_diff(4 * 200) <= 4 * 2, "{report:#}");
    assert!(count("/later_turns/prompt_tokens") > first + 4 * (30 + 20), "{report:#}");

    let text = bench(&served.url, load).succeeds();
    for part in ["3 clients, 4 chats of 2 turns", "160 tokens", "later turns", "between tokens"] {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
    // With one model, any name would reach it.
    let with_two = Served::start(serve().option("--model", Tiny::get().model("qwen3")));
    bench(&with_two.url, "--model other").fails_with(&["404", "not served here"]);
    bench(&served.url, "--prompt-tokens 600").fails_with(&["400", "the limit is 512"]);
}

#[test]
fn later_turns_report_the_tokens_that_were_cached() {
    let load = "--clients 2 --chats 3 --turns 2 --prompt-tokens 230 --new-tokens 4";
    let cached = |launch| {
        let report = bench(&Served::start(launch).url, load).json();
        ["first_turns", "later_turns"].map(|turns| report[turns]["cached_tokens"].as_u64())
    };
    assert_eq!(cached(serve()), [Some(0), Some(3 * 192)]);
    assert_eq!(cached(serve().arg("--no-prefix-cache")), [Some(0), Some(0)]);
}

#[test]
fn the_key_is_taken_as_serve_takes_it() {
    const KEY: &str = "the-right-key";
    let served = Served::start(serve().option("--api-key", KEY));
    let bench = || bench(&served.url, "--chats 1 --prompt-tokens 40 --new-tokens 2");
    assert_exit(&bench().finish(), 2, &["401", "--api-key"]);
    assert_exit(&bench().option("--api-key", "another").finish(), 2, &["key is wrong"]);
    assert_exit(&bench().option("--api-key", "a\nb").finish(), 2, &["more than one line"]);

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("{KEY}\n")).unwrap();
    bench().option("--api-key-file", file.path()).succeeds();
    bench().env("CRYNUX_LAUNCH_API_KEY", KEY).succeeds();
}
