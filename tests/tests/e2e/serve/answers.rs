use std::fs;

use crynux_tests::{Launch, Served, Tiny};
use serde_json::{Value, json};

use super::rig::*;

#[test]
fn a_stream_says_what_the_whole_answer_says() {
    let served = serve("llama");
    let mut request = chat(json!({"n": 3, "logprobs": true, "top_logprobs": 2, "stop": "w3"}));
    let whole = answer(&served, CHAT, &request);
    request["stream"] = true.into();
    request["stream_options"] = json!({"include_usage": true});
    let events = served.post(CHAT, &request).events();

    let choices = whole["choices"].as_array().unwrap();
    assert_eq!(choices.len(), 3);
    assert_ne!(choices[0]["message"], choices[1]["message"]);
    for (index, choice) in choices.iter().enumerate() {
        assert_eq!(joined(&events, index), choice["message"]["content"]);
        assert_eq!(gathered(&events, index, "/delta/role"), ["assistant"]);
        assert_eq!(gathered(&events, index, "/finish_reason"), [&choice["finish_reason"]]);
        let scores = gathered(&events, index, "/logprobs/content").into_iter();
        let scores: Value = scores.flat_map(|list| list.as_array().unwrap().clone()).collect();
        assert_eq!(scores, choice["logprobs"]["content"]);
    }
    let [.., last, done] = &events[..] else { panic!("{events:?}") };
    assert_eq!((&last["usage"], done), (&whole["usage"], &json!("[DONE]")));
}

#[test]
fn a_stop_string_cuts_the_text_and_ends_the_task() {
    let served = serve("llama");
    let free = answer(&served, CHAT, &chat(json!({"max_tokens": 200})));
    let stop =
        content(&free).split(' ').find(|word| word.starts_with('w')).unwrap()[..3].to_owned();
    let stopped = answer(&served, CHAT, &chat(json!({"max_tokens": 200, "stop": ["never", stop]})));
    assert_eq!(content(&stopped), content(&free).split(&stop).next().unwrap());
    assert_eq!(free["choices"][0]["finish_reason"], "length");
    assert_eq!(stopped["choices"][0]["finish_reason"], "stop");
    assert!(stopped["usage"]["completion_tokens"].as_u64().unwrap() < 200);
}

#[test]
fn logprobs_are_the_softmax_of_the_models_logits() {
    let folder = tempfile::tempdir().unwrap();
    let (logits, report) = (folder.path().join("logits"), folder.path().join("report"));
    Launch::run_on_cpu(1)
        .args(["--numerics", "invariant", "--prompt", "Hello", "--max-new-tokens", "1"])
        .option("--model", name("llama"))
        .option("--logits", &logits)
        .option("--report", &report)
        .succeeds();
    let logits = fs::read(logits).unwrap();
    let logits: Vec<f64> =
        logits.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word).into()).collect();
    let total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
    let mut expected: Vec<f64> = logits.iter().map(|logit| logit - total).collect();
    expected.sort_by(|a, b| b.total_cmp(a));

    let request = chat(json!({"temperature": 0, "logprobs": true, "top_logprobs": 5}));
    let answer = answer(&serve("llama"), CHAT, &request);
    let first = &answer["choices"][0]["logprobs"]["content"][0];
    let likeliest = first["top_logprobs"].as_array().unwrap();
    assert_eq!((likeliest.len(), &first["logprob"]), (5, &likeliest[0]["logprob"]));
    for (given, expected) in likeliest.iter().zip(expected) {
        assert!((given["logprob"].as_f64().unwrap() - expected).abs() < 1e-5, "{given} {expected}");
    }
}

#[test]
fn each_prompt_of_a_list_is_completed_as_it_is_alone() {
    let served = serve("llama");
    let complete = |prompt: Value| {
        let request = json!({"prompt": prompt, "n": 2, "seed": -2, "logprobs": 1});
        let mut choices = answer(&served, COMPLETIONS, &request)["choices"].take();
        let choices = choices.as_array_mut().unwrap().iter_mut().enumerate();
        let numbered = |(index, choice): (usize, &mut Value)| {
            assert_eq!(choice["index"].take(), index);
            choice.take()
        };
        choices.map(numbered).collect::<Vec<_>>()
    };
    let alone = [complete(json!("ab")), complete(json!("cde"))].concat();
    assert_eq!(complete(json!(["ab", "cde"])), alone);
    assert_eq!(complete(json!([[97, 98], [99, 100, 101]])), alone);
}

#[test]
fn a_history_as_agent_frameworks_send_it_means_what_the_plain_one_does() {
    let served = serve("llama");
    let said =
        |messages| content(&answer(&served, CHAT, &chat(json!({"messages": messages})))).to_owned();
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{"}});
    let decorated = json!([
        {"role": "system", "content": [{"type": "text", "text": "a", "cache_control": {}}]},
        {"role": "developer", "content": "b"},
        {"role": "assistant", "reasoning": "c", "provider_specific_fields": {}, "tool_calls": [call]},
    ]);
    let plain = json!([{"role": "system", "content": "a\n\nb"}, {"role": "assistant", "content": "", "reasoning_content": "c", "tool_calls": [call]}]);
    assert_eq!(said(decorated), said(plain));
}

#[test]
fn the_fingerprint_changes_only_when_the_bits_may() {
    let seen = |launch: Launch| {
        let request = chat(json!({"logprobs": true}));
        let mut answer = answer(&Served::start(launch), CHAT, &request);
        (answer["system_fingerprint"].take(), answer["choices"].take())
    };
    let reference = |ranks| launch("llama", ranks).args(["--numerics", "reference"]);
    let (invariant, one) = (seen(launch("llama", 1)), seen(reference(1)));
    assert_eq!(seen(launch("llama", 3)), invariant);
    assert_eq!(seen(reference(2).args(["--mode", "device-map"])), one);

    let halved = seen(launch("llama", 1).args(["--dtype", "bfloat16"]));
    let all = [invariant, one, seen(reference(2)), halved];
    let distinct: std::collections::HashSet<_> = all.iter().map(|(name, _)| name).collect();
    assert_eq!(distinct.len(), all.len(), "{distinct:?}");
}

#[test]
fn other_weights_have_another_fingerprint() {
    let model = Tiny::get().copy_of("llama");
    let fingerprint = || {
        let served = Served::start(Launch::new("serve").on_cpu(1).option("--model", model.path()));
        answer(&served, CHAT, &chat(json!({})))["system_fingerprint"].take()
    };
    let before = fingerprint();
    assert_eq!(fingerprint(), before);
    let path = model.path().join("model.safetensors");
    let mut weights = fs::read(&path).unwrap();
    *weights.iter_mut().nth_back(3).unwrap() ^= 1;
    fs::write(path, weights).unwrap();
    assert_ne!(fingerprint(), before);
}
