use crynux_tests::{Launch, Served, Tiny};
use serde_json::{Value, json};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";

pub fn name(model: &str) -> String {
    Tiny::get().model(model).to_str().unwrap().into()
}

pub fn launch(model: &str, ranks: usize) -> Launch {
    Launch::new("serve").on_cpu(ranks).option("--model", name(model))
}

pub fn serve(model: &str) -> Served {
    Served::start(launch(model, 1))
}

/// A seeded chat request of 24 tokens, with some keys changed.
pub fn chat(changes: Value) -> Value {
    let mut request = json!({
        "messages": [{"role": "user", "content": "Hello"}],
        "seed": 7,
        "max_tokens": 24,
        "ignore_eos": true,
    });
    request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    request
}

#[track_caller]
pub fn answer(served: &Served, path: &str, request: &Value) -> Value {
    let reply = served.post(path, request);
    let (status, body) = (reply.status, reply.json());
    assert_eq!(status, 200, "{body}");
    body
}

pub fn cached_tokens(answer: &Value) -> u64 {
    answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

/// `name` has its labels, and lacks the product's prefix.
pub fn metric(served: &Served, name: &str) -> Option<u64> {
    let (metrics, start) = (served.get("/metrics").text(), format!("crynux_launch_{name} "));
    metrics.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
}

pub fn kv_cache_tokens(served: &Served, state: &str) -> Option<u64> {
    metric(served, &format!("kv_cache_tokens{{state=\"{state}\"}}"))
}

/// The ranks stand still during `action`, so all that it sends finds the engine in one state.
pub fn while_frozen<T>(served: &mut Served, action: impl FnOnce(&Served) -> T) -> T {
    served.wait_until_ready();
    let ranks = served.ranks();
    ranks.iter().for_each(|rank| rank.freeze());
    let result = action(served);
    ranks.iter().for_each(|rank| rank.signal(libc::SIGCONT));
    result
}

pub fn content(answer: &Value) -> &str {
    answer["choices"][0]["message"]["content"].as_str().unwrap()
}

/// What a stream's chunks say at `pointer` of one choice.
pub fn gathered<'a>(events: &'a [Value], index: usize, pointer: &str) -> Vec<&'a Value> {
    let choices = events.iter().map(|event| &event["choices"][0]);
    let own = choices.filter(|choice| choice["index"] == index);
    own.filter_map(|choice| choice.pointer(pointer)).filter(|value| !value.is_null()).collect()
}

pub fn joined(events: &[Value], index: usize) -> String {
    gathered(events, index, "/delta/content").iter().map(|text| text.as_str().unwrap()).collect()
}
