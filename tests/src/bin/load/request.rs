//! Requests of every kind, and what in their answers must not depend on the server's load.

use std::net::TcpStream;
use std::path::Path;

use crynux_tests::{Random, Reply, Served};
use serde_json::{Value, json};

pub struct Request {
    path: &'static str,
    pub body: Value,
}

impl Request {
    pub fn random(model: &Path, random: &mut Random) -> Self {
        let length = 1 + random.below(100);
        let prompt: String = (0..length).map(|_| (b'a' + random.below(26) as u8) as char).collect();
        let mut body = json!({
            "model": model,
            "seed": random.below(1 << 31),
            "temperature": random.below(3) as f64 / 2.0,
            "max_tokens": 1 + random.below(48),
            "n": if random.below(4) == 0 { 3 } else { 1 },
        });
        if random.below(2) == 0 {
            body["stream"] = true.into();
            body["stream_options"] = json!({"include_usage": true});
        }
        // Log-probabilities show a changed bit that the text would hide.
        let is_scored = random.below(2) == 0;
        let path = if random.below(2) == 0 {
            body["messages"] = json!([{"role": "user", "content": prompt}]);
            body["logprobs"] = is_scored.into();
            "/v1/chat/completions"
        } else {
            body["prompt"] = prompt.into();
            body["logprobs"] = is_scored.then_some(2).into();
            "/v1/completions"
        };
        Self { path, body }
    }

    pub fn is_streamed(&self) -> bool {
        self.body["stream"] == true
    }

    pub fn send(&self, served: &Served) -> TcpStream {
        served.send(&format!("POST {}", self.path), &[], self.body.to_string().as_bytes())
    }

    /// The answer or its chunks, without their id, their time and how much of the prompt was cached.
    pub fn answer(&self, reply: Reply) -> Vec<Value> {
        let status = reply.status;
        assert!(status == 200, "{} was answered {status}: {}", self.body, reply.text());
        let mut parts = if self.is_streamed() { reply.events() } else { vec![reply.json()] };
        if self.is_streamed() {
            assert_eq!(parts.pop(), Some("[DONE]".into()), "the end of {}", self.body);
        }
        for part in parts.iter_mut().filter_map(Value::as_object_mut) {
            part.retain(|key, _| !matches!(key.as_str(), "id" | "created"));
            if let Some(usage) = part.get_mut("usage").and_then(Value::as_object_mut) {
                usage.remove("prompt_tokens_details");
            }
        }
        parts
    }
}
