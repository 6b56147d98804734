//! A server with OpenAI's chat API, whose answers a test writes byte by byte.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

/// The connection's end is the body's.
pub const STREAM_HEAD: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\nConnection: close\r\n\r\n";
pub const WORD: &str = "data: {\"choices\": [{\"delta\": {\"content\": \" word\"}}]}\n\n";
pub const DONE: &str = "data: [DONE]\n\n";

pub struct Mock {
    pub url: String,
    requests: Arc<Mutex<Vec<Value>>>,
}

impl Mock {
    /// `answer` gives a chat's whole response.
    pub fn start(answer: impl Fn(&Value) -> String + Send + Sync + 'static) -> Self {
        Self::writing(move |request, stream| drop(stream.write_all(answer(request).as_bytes())))
    }

    pub fn writing(answer: impl Fn(&Value, &mut TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (mock, answer) = (Self { url, requests: Arc::default() }, Arc::new(answer));
        let requests = mock.requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (requests, answer) = (requests.clone(), answer.clone());
                thread::spawn(move || match read_body(&stream) {
                    Some(request) => {
                        requests.lock().unwrap().push(request.clone());
                        answer(&request, &mut stream);
                    }
                    None => {
                        let models = json!({"data": [{"id": "first"}, {"id": "second"}]});
                        let list = response(200, "application/json", &models.to_string());
                        stream.write_all(list.as_bytes()).unwrap();
                    }
                });
            }
        });
        mock
    }

    /// The timed requests since the last call.
    pub fn take_timed(&self) -> Vec<Value> {
        self.requests.lock().unwrap().drain(..).filter(|request| !is_probe(request)).collect()
    }
}

fn read_body(stream: &TcpStream) -> Option<Value> {
    let mut reader = BufReader::new(stream);
    let head = (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let length = |line: String| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok();
    let length = head.filter_map(length).last()?;
    Some(serde_json::from_reader(reader.take(length)).unwrap())
}

pub fn is_probe(request: &Value) -> bool {
    request["max_tokens"] == 1
}

/// A word is two tokens, and the template adds five to each message.
pub fn tokens(message: &Value) -> usize {
    5 + 2 * message["content"].as_str().unwrap().split_whitespace().count()
}

/// Without `ignore_eos` the answer ends after two words. All but the last message are cached.
pub fn completion(request: &Value) -> String {
    let limit = request["max_tokens"].as_u64().unwrap() as usize;
    let words = if request["ignore_eos"] == true { limit } else { limit.min(2) };
    let mut text = STREAM_HEAD.to_owned() + &WORD.repeat(words);
    if request["stream_options"]["include_usage"] == true {
        let (last, earlier) = request["messages"].as_array().unwrap().split_last().unwrap();
        let cached: usize = earlier.iter().map(tokens).sum();
        let usage = json!({
            "prompt_tokens": cached + tokens(last),
            "completion_tokens": words,
            "prompt_tokens_details": {"cached_tokens": cached},
        });
        text += &format!("data: {}\n\n", json!({"choices": [], "usage": usage}));
    }
    text + DONE
}

pub fn response(status: u16, kind: &str, body: &str) -> String {
    let length = body.len();
    format!("HTTP/1.1 {status} X\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n\r\n{body}")
}

pub fn refusal(status: u16, message: &str) -> String {
    response(status, "application/json", &json!({"error": {"message": message}}).to_string())
}
