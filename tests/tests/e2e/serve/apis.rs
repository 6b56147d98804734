//! What is the same in every API: the answer, the log and CORS.

use crynux_tests::{Reply, Served};
use serde_json::{Value, json};

use super::rig::*;

const SECRET: &str = "Quelimane";

#[test]
fn every_api_gives_one_answer_and_logs_no_text() {
    let mut served = Served::start(launch("llama", 1).args(["--served-model-name", "a,b"]));
    let user = json!({"role": "user", "content": SECRET});
    let common = |mut request: Value| {
        (request["seed"], request["ignore_eos"], request["model"]) =
            (7.into(), true.into(), "B".into());
        request
    };
    let messages = json!([{"role": "system", "content": "Be brief."}, user]);
    let completion =
        answer(&served, CHAT, &common(json!({"messages": messages, "max_tokens": 24})));
    let request =
        json!({"instructions": "Be brief.", "input": SECRET, "max_output_tokens": 24, "new": 1});
    let response = answer(&served, "/v1/responses", &common(request));
    let request = json!({"system": "Be brief.", "messages": [user], "max_tokens": 24});
    let message = answer(&served, "/v1/messages", &common(request));
    assert_eq!(response["output"][0]["content"][0]["text"], content(&completion));
    assert_eq!(message["content"][0]["text"], content(&completion));
    assert!([&completion, &response, &message].iter().all(|it| it["model"] == "a"));
    let listed = served.get("/v1/models").json();
    assert_eq!([&listed["data"][0]["id"], &listed["data"][1]["id"]], ["a", "b"]);

    let tokens = answer(&served, "/tokenize", &json!({"messages": messages}));
    assert_eq!(tokens["count"], completion["usage"]["prompt_tokens"]);
    let text = answer(&served, "/detokenize", &json!({"tokens": tokens["tokens"]}));
    assert_eq!(answer(&served, "/tokenize", &json!({"content": text["content"]})), tokens);
    let request = common(json!({"prompt": tokens["tokens"], "max_tokens": 24}));
    assert_eq!(answer(&served, COMPLETIONS, &request)["choices"][0]["text"], content(&completion));

    assert_eq!(served.post(CHAT, &chat(json!({"seed": SECRET}))).status, 400);
    served.post(CHAT, &chat(json!({"stream": true}))).events();
    served.launch.wait_until(|launch| launch.stderr().matches("POST /").count() >= 9);
    let log = served.launch.stderr();
    assert!(!log.contains(SECRET) && log.matches("POST /").count() == 9, "{log}");
    for words in
        ["/v1/messages: 200", "400 invalid_value (seed)", "24 generated", r#"ignoring ["new"]"#]
    {
        assert!(log.contains(words), "{words}: {log}");
    }
}

#[test]
fn only_a_page_of_an_allowed_origin_is_answered() {
    let options = ["--allow-origin", "http://localhost:3000/", "--api-key", "secret"];
    let served = Served::start(launch("llama", 1).args(options));
    let send = |line: &str, headers: &[&str]| {
        let reply = Reply::from(served.send(line, headers, b""));
        let header = |name| reply.header(name).map(str::to_owned);
        (
            reply.status,
            header("access-control-allow-origin"),
            header("access-control-allow-headers"),
        )
    };
    let (own, other) = ("Origin: http://localhost:3000", "Origin: http://localhost:3001");
    let (allowed, key) = (Some("http://localhost:3000".to_owned()), "x-api-key: secret");
    let asks = "Access-Control-Request-Headers: x-api-key";
    let preflight = send("OPTIONS /v1/messages", &[own, asks]);
    assert_eq!(preflight, (200, allowed.clone(), Some("x-api-key".into())));
    assert_eq!(send("OPTIONS /v1/messages", &[other, asks]).1, None);
    assert_eq!(send("GET /v1/models", &[own, key]), (200, allowed.clone(), None));
    // The page can read why it is refused.
    assert_eq!(send("GET /v1/models", &[own]), (401, allowed, None));
    assert_eq!(send("GET /v1/models", &[other, key]), (403, None, None));
}
