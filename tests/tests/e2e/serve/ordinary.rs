//! Requests as clients of other servers send them.

use crynux_tests::{Reply, Served};
use serde_json::{Value, json};

use super::rig::*;

#[test]
fn ordinary_requests_do_what_they_ask() {
    let served = Served::start(launch("llama", 1).args(["--max-output-tokens", "50"]));
    let ask = |changes: Value| answer(&served, CHAT, &chat(changes));
    let said = |changes: Value| content(&ask(changes)).to_owned();
    let length = |changes: Value| ask(changes)["usage"]["completion_tokens"].clone();

    for ceiling in [json!(65_536), json!(-1), json!(u64::MAX), json!(1e30)] {
        assert_eq!(length(json!({"max_tokens": ceiling})), 50);
    }
    assert_eq!(length(json!({"n_predict": 3})), 3);

    // A token's id is its byte. `b` overtakes `a` once that has been penalised enough.
    let biased = |mut changes: Value| {
        changes["logit_bias"] = json!({"97": 100, "98": 100});
        (changes["temperature"], changes["max_tokens"]) = (0.into(), 40.into());
        said(changes)
    };
    assert!(biased(json!({})).chars().all(|it| "ab".contains(it)));
    assert!(biased(json!({"frequency_penalty": 2})).matches('a').count().abs_diff(20) <= 3);
    assert_ne!(biased(json!({"presence_penalty": -2})), biased(json!({"presence_penalty": 2})));
    assert_eq!(said(json!({"logit_bias": [[97, 100], [98, false]]})), "a".repeat(24));

    let ends = |min_tokens| {
        length(json!({"ignore_eos": false, "logit_bias": {"258": 100}, "min_tokens": min_tokens}))
    };
    assert_eq!([ends(0), ends(5)], [1, 6]);
    assert_eq!(length(json!({"logit_bias": {"97": 100}, "stop_token_ids": [97]})), 1);

    let llama_cpp = json!({"repeat_penalty": 9, "typ_p": 0.5, "cache_prompt": true, "mirostat": 0});
    assert_eq!(said(llama_cpp), said(json!({"repetition_penalty": 9, "typical_p": 0.5})));
    assert_eq!(said(json!({"repeat_penalty": 9, "repeat_last_n": 0})), said(json!({})));
    assert_ne!(said(json!({"seed": -1})), said(json!({"seed": -1})));

    let unused =
        json!({"stop": [""], "grammar": "", "samplers": ["top_k"], "enable_thinking": false});
    assert_eq!(said(unused), said(json!({})));

    let prompt = |request: Value| answer(&served, "/tokenize", &request)["tokens"].take();
    let tool = |name| json!({"type": "function", "function": {"name": name}});
    let with_system =
        |text| json!([{"role": "system", "content": text}, {"role": "user", "content": ""}]);
    let allowed =
        json!({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("g")]}});
    let billed = with_system("x-anthropic-billing-header: cch=1;\nBe brief.");
    assert_eq!(
        prompt(
            json!({"messages": billed, "tools": [tool("f"), tool("g")], "tool_choice": allowed})
        ),
        prompt(json!({"messages": with_system("Be brief."), "tools": [tool("g")]}))
    );

    let whole = chat(json!({"messages": [{"role": "user", "content": "a\u{fffd}"}]}));
    let half = whole.to_string().replace('\u{fffd}', r"\ud83d");
    let reply = Reply::from(served.send(&format!("POST {CHAT}"), &[], half.as_bytes())).json();
    assert_eq!(content(&reply), content(&answer(&served, CHAT, &whole)));
}
