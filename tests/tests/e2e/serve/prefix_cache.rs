//! The prefix cache, as a client and the metrics see it. A byte is a token.

use crynux_tests::Served;
use serde_json::{Value, json};

use super::rig::*;
use crate::stand_ins::wait_until;

fn uncached() -> Served {
    Served::start(launch("llama", 1).arg("--no-prefix-cache"))
}

/// Its prompt has two whole pages.
fn two_pages(salt: Value) -> Value {
    chat(json!({"messages": [{"role": "user", "content": "Why? ".repeat(26)}], "cache_salt": salt}))
}

#[test]
fn later_turns_are_cached_and_keep_their_answers() {
    let (cold, whole, streamed) = (uncached(), serve("llama"), serve("llama"));
    let (mut messages, mut cached, mut total) = (Vec::new(), 0, 0);
    for turn in 0..3 {
        messages.push(json!({"role": "user", "content": format!("{turn}? ").repeat(25)}));
        let request = chat(json!({"messages": messages, "max_tokens": 8, "logprobs": true}));
        let expected = answer(&cold, CHAT, &request);
        assert_eq!(cached_tokens(&expected), 0);

        let actual = answer(&whole, CHAT, &request);
        assert_eq!((&actual["choices"], cached_tokens(&actual)), (&expected["choices"], cached));

        let mut request = request;
        request["stream"] = true.into();
        request["stream_options"] = json!({"include_usage": true});
        let events = streamed.post(CHAT, &request).events();
        assert_eq!(joined(&events, 0), content(&expected));
        assert_eq!(events[events.len() - 2]["usage"], actual["usage"]);

        messages.push(json!({"role": "assistant", "content": content(&expected)}));
        total += cached;
        cached = expected["usage"]["prompt_tokens"].as_u64().unwrap() / 64 * 64;
    }
    assert!(total >= 64 + 192, "{total}");
    let counted = [&cold, &whole, &streamed].map(|it| metric(it, "cached_prompt_tokens_total"));
    assert_eq!(counted, [0, total, total].map(Some));
}

#[test]
fn only_requests_with_the_same_salt_share_a_prefix() {
    let served = serve("llama");
    let salts = [None, Some("a"), Some("b"), Some("a"), Some("b"), None];
    let answers = salts.map(|salt| answer(&served, CHAT, &two_pages(salt.into())));
    assert_eq!(answers.each_ref().map(cached_tokens), [0, 0, 0, 128, 128, 128]);
    assert!(answers.iter().all(|it| it["choices"] == answers[0]["choices"]));

    let complete = |salt| json!({"prompt": "a".repeat(70), "max_tokens": 1, "cache_salt": salt});
    let answers = ["a", "b", "a"].map(|salt| answer(&served, COMPLETIONS, &complete(salt)));
    assert_eq!(answers.each_ref().map(cached_tokens), [0, 0, 64]);
}

#[test]
fn a_prompt_returns_to_the_replica_that_has_it() {
    let mut served = Served::start(launch("llama", 2).args(["--replicas", "2"]));
    let requests = ["a", "b"].map(|salt| two_pages(salt.into()));
    // The first cannot end, so the second goes to the other replica.
    let replies = while_frozen(&mut served, |served| {
        requests.clone().map(|mut request| {
            request["stream"] = true.into();
            served.post(CHAT, &request)
        })
    });
    let first = replies.map(|reply| joined(&reply.events(), 0));
    for (request, first) in requests.iter().zip(first) {
        let again = answer(&served, CHAT, request);
        assert_eq!((cached_tokens(&again), content(&again)), (128, first.as_str()));
    }
}

#[test]
fn a_bad_salt_is_refused_by_name() {
    let served = serve("llama");
    answer(&served, CHAT, &two_pages("a".repeat(1024).into()));
    for salt in [json!(""), json!("a".repeat(1025)), json!(7), json!(["a"])] {
        let reply = served.post(CHAT, &two_pages(salt));
        let (status, body) = (reply.status, reply.json());
        assert_eq!((status, &body["error"]["param"]), (400, &json!("cache_salt")), "{body}");
    }
}

#[test]
fn the_metrics_show_who_holds_the_cache_and_count_preemptions() {
    let small = ["--context", "256", "--cache-tokens", "256", "--step-timeout", "600"];
    let mut served = Served::start(launch("llama", 1).args(small));
    let await_cache = |served: &Served, tokens: [u64; 3]| {
        let states = ["in_use", "evictable", "free"];
        wait_until(|| states.map(|state| kv_cache_tokens(served, state)) == tokens.map(Some));
    };
    let streaming = |text: &str, max_tokens: usize| {
        let messages = json!([{"role": "user", "content": text}]);
        chat(json!({"messages": messages, "max_tokens": max_tokens, "stream": true}))
    };

    let reply = while_frozen(&mut served, |served| {
        await_cache(served, [0, 0, 256]);
        let reply = served.post(CHAT, &streaming(&"Why? ".repeat(26), 4));
        await_cache(served, [192, 0, 64]);
        reply
    });
    reply.text();
    await_cache(&served, [0, 128, 128]);
    assert_eq!(metric(&served, "preemptions_total"), Some(0));

    // Each starts in one page of the four, and ends in three.
    let requests = ["Who?", "How?"].map(|text| streaming(text, 130));
    let replies =
        while_frozen(&mut served, |served| requests.each_ref().map(|it| served.post(CHAT, it)));
    let together = replies.map(|reply| joined(&reply.events(), 0));
    assert_eq!(together, requests.map(|it| joined(&served.post(CHAT, &it).events(), 0)));
    wait_until(|| metric(&served, "preemptions_total") == Some(1));
}

#[test]
fn choices_that_outgrow_the_cache_fail_and_are_never_cut_short() {
    let start = |cache| {
        Served::start(launch("llama", 1).args(["--context", "256", "--cache-tokens", cache]))
    };
    let (small, large) = (start("256"), start("1024"));
    let choices = |served, request: &Value| answer(served, CHAT, request)["choices"].clone();

    let mut request = chat(json!({"n": 4, "max_tokens": 300}));
    assert_eq!(choices(&large, &request)[3]["finish_reason"], "length");
    let reply = small.post(CHAT, &request);
    assert_eq!(reply.status, 400);
    let message = reply.json()["error"]["message"].to_string();
    assert!(message.contains("KV cache was full after 41 new tokens in each of 4"), "{message}");
    request["stream"] = true.into();
    let events = small.post(CHAT, &request).events();
    assert_eq!(events.last().unwrap()["error"]["code"], "context_length_exceeded");

    let all_that_fits = chat(json!({"n": 4, "max_tokens": 41}));
    let fills_the_context = chat(json!({"max_tokens": 300}));
    let greedy = content(&answer(&large, CHAT, &chat(json!({"temperature": 0})))).to_owned();
    let stop = greedy.chars().next().unwrap().to_string();
    let stops_early = chat(json!({"n": 4, "max_tokens": 300, "temperature": 0, "stop": stop}));
    for request in [all_that_fits, fills_the_context, stops_early] {
        assert_eq!(choices(&small, &request), choices(&large, &request));
    }
}
