//! What is sent, and what is made of the answers.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use super::bench;
use super::mock::*;

#[test]
fn chats_share_the_system_message_and_keep_their_replies() {
    let mock = Mock::start(completion);
    let load = "--clients 2 --chats 3 --turns 2 --new-tokens 3";
    let lengths = "--prompt-tokens 200 --turn-tokens 20 --system-tokens 100";
    let report = bench(&mock.url, &format!("{load} {lengths}")).json();

    let requests = mock.take_timed();
    assert!(requests.iter().all(|request| request["model"] == "first"));
    let chats = Vec::from_iter(requests.iter().map(|it| it["messages"].as_array().unwrap()));
    let distinct = |index: usize| {
        let messages = chats.iter().filter_map(|chat| chat.get(index));
        BTreeSet::from_iter(messages.map(Value::to_string)).len()
    };
    assert_eq!((chats.len(), [0, 1, 3].map(distinct)), (6, [1, 3, 3]));
    let longest = chats.iter().max_by_key(|chat| chat.len()).unwrap();
    assert_eq!(longest[2], json!({"role": "assistant", "content": " word word word"}));
    assert_eq!(Vec::from_iter(longest.iter().map(tokens)), [105, 195, 11, 25]);

    let counts = |turns: &Value| json!([turns["prompt_tokens"], turns["cached_tokens"]]);
    assert_eq!(counts(&report["first_turns"]), json!([3 * 300, 3 * 105]));
    assert_eq!(counts(&report["later_turns"]), json!([3 * 336, 3 * 311]));
    assert_eq!([&report["output_tokens"], &report["short_answers"]], [18, 0]);
}

#[test]
fn only_a_seed_repeats_a_runs_prompts() {
    let mock = Mock::start(completion);
    let run = |seed: &str| {
        let report = bench(&mock.url, &format!("--clients 1 --chats 2 {seed}")).json();
        (report["load"]["seed"].clone(), mock.take_timed())
    };
    let (seed, first) = run("");
    assert_ne!(run("").1, first);
    assert_eq!(run(&format!("--seed {seed}")).1, first);
}

#[test]
fn all_clients_are_in_flight_at_once() {
    let all = Barrier::new(40);
    let mock = Mock::start(move |request| {
        if !is_probe(request) {
            all.wait();
        }
        completion(request)
    });
    assert_eq!(
        bench(&mock.url, "--clients 40 --new-tokens 2 --timeout 60").json()["requests"],
        160
    );
}

#[test]
fn a_pause_in_a_stream_is_the_longest_time_between_tokens() {
    let mock = Mock::writing(|request, stream| {
        write!(stream, "{STREAM_HEAD}{WORD}").unwrap();
        if !is_probe(request) {
            thread::sleep(Duration::from_secs(2));
        }
        write!(stream, "{}{DONE}", WORD.repeat(3)).unwrap();
    });
    let report = bench(&mock.url, "--chats 1 --new-tokens 4").json();
    let milliseconds = |key| report.pointer(key).unwrap().as_f64().unwrap();
    let pause = milliseconds("/between_tokens_ms/max");
    assert!(pause > milliseconds("/first_token_ms/max"), "{report:#}");
    assert!(pause > 10.0 * milliseconds("/between_tokens_ms/median"), "{report:#}");
}

#[test]
fn a_parameter_that_the_server_refuses_is_left_out() {
    for (refused, output_tokens, has_usage, warning) in [
        (&["ignore_eos"][..], 2, true, "refuses ignore_eos"),
        (&["stream_options"], 5, false, "does not count tokens"),
        (&["ignore_eos", "stream_options"], 2, false, "refuses ignore_eos"),
    ] {
        let mock =
            Mock::start(move |request| match refused.iter().any(|it| !request[it].is_null()) {
                true => refusal(400, "unknown parameter"),
                false => completion(request),
            });
        let run = bench(&mock.url, "--chats 1 --new-tokens 5 --json").finish();
        assert!(run.status.success() && run.stderr.contains(warning), "{run:?}");
        let report: Value = serde_json::from_str(&run.stdout).unwrap();
        assert_eq!(report["output_tokens"], output_tokens);
        assert_eq!(report["short_answers"], u8::from(output_tokens < 5));
        assert_eq!(report["prompt_tokens"].is_u64(), has_usage);
    }
}
