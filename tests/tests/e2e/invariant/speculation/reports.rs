//! What `serve` says of drafts, and where it says nothing.

use crynux_tests::{Launch, Served, Tiny};
use serde_json::{Value, json};

fn serve(speculate: &str) -> Served {
    let launch = Launch::new("serve").on_cpu(1).option("--model", Tiny::get().model("qwen3"));
    Served::start(launch.option("--speculate", speculate))
}

/// A response without what is new each time. Its answer of three letters ends at a stop string.
fn response(served: &Served) -> Value {
    let request = json!({
        "messages": [{"role": "user", "content": "Hello"}],
        "seed": 7,
        "temperature": 2,
        "max_tokens": 400,
        "logit_bias": {"97": 100, "98": 100, "99": 100},
        "stop": "abcb",
        "logprobs": true,
    });
    let mut response = served.post("/v1/chat/completions", &request).json();
    assert_eq!(response["choices"][0]["finish_reason"], "stop", "{response}");
    response.as_object_mut().unwrap().retain(|key, _| key != "id" && key != "created");
    response
}

#[test]
fn drafts_are_in_the_status_the_metrics_and_the_log_but_in_no_response() {
    let (plain, mut served) = (serve("off"), serve("4"));
    assert_eq!(response(&served), response(&plain));
    assert_eq!(plain.get("/status").json()["drafted_tokens"], 0);

    served.launch.wait_until(|launch| launch.stderr().contains("POST /"));
    let log = served.launch.stderr();
    let words = log.split_once(" drafted tokens accepted").expect(&log).0.rsplit(' ');
    let [drafted, accepted] = [0, 2].map(|at| words.clone().nth(at).unwrap().parse().unwrap());
    assert!((1..drafted).contains(&accepted), "{log}");
    // The engine may have run on, until it heard of the stop string.
    let (status, metrics) = (served.get("/status").json(), served.get("/metrics").text());
    for (key, logged) in [("drafted_tokens", drafted), ("accepted_tokens", accepted)] {
        let start = format!("crynux_launch_{key}_total ");
        let metric = metrics.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok());
        let counts = [Some(logged), status[key].as_u64(), metric].map(Option::unwrap);
        assert!(counts.is_sorted(), "{key}: {counts:?}");
    }
    assert!(status["accepted_tokens"].as_u64() < status["drafted_tokens"].as_u64());
}
