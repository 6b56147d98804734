//! Each way that a server can fail has its message, and none hangs.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use serde_json::Value;

use super::bench;
use super::mock::*;
use crate::stand_ins::assert_exit;

#[test]
fn a_dead_or_silent_address_is_named() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    // Nothing listens on a client's port, and no other test can take it.
    let client = TcpStream::connect(silent.local_addr().unwrap()).unwrap();
    let dead = client.local_addr().unwrap().to_string();
    assert_exit(&bench(&dead, "").finish(), 1, &[&dead, "refused", "--url"]);
    let silent = silent.local_addr().unwrap().to_string();
    assert_exit(&bench(&silent, "--timeout 0.5").finish(), 1, &[&silent, "0.5 s (--timeout)"]);
}

#[test]
fn a_server_that_cannot_be_measured_is_refused_before_the_run() {
    let page = "<html>\n<body>Sign in</body>\n</html>";
    for (answer, cause) in [
        (response(200, "text/html; charset=utf-8", page), "an HTML page, which is not OpenAI's"),
        (response(502, "text/html", page), "502 Bad Gateway: an HTML page"),
        (response(200, "application/json", "{}"), "does not stream"),
        (response(308, "text/plain", ""), "308 Permanent Redirect: no message; check --url"),
        (refusal(400, "no chat template"), "400 Bad Request: no chat template"),
        ("SSH-2.0-Mock\r\n".into(), "something other than HTTP"),
    ] {
        let mock = Mock::start(move |_| answer.clone());
        bench(&mock.url, "").fails_with(&[&mock.url, cause]);
    }
}

#[test]
fn failed_requests_are_counted_by_cause_and_the_others_are_measured() {
    let sent = AtomicUsize::new(0);
    let chunked = STREAM_HEAD.replace("Connection: close", "Transfer-Encoding: chunked");
    let mock = Mock::start(move |request| {
        match (!is_probe(request)).then(|| sent.fetch_add(1, Ordering::Relaxed)) {
            Some(0 | 1) => refusal(429, "the queue is full"),
            Some(2) => format!("{STREAM_HEAD}{WORD}"),
            Some(3) => format!("{chunked}ffff\r\n{WORD}"),
            Some(4) => format!("{STREAM_HEAD}{WORD}data: {{\"error\": \"no memory\"}}\n\n"),
            _ => completion(request),
        }
    });
    let run = bench(&mock.url, "--clients 1 --chats 6 --turns 2 --new-tokens 3 --json").finish();
    assert_exit(&run, 1, &["5 of 7 requests failed, 2 of them", "429", "fewer --clients"]);
    let report: Value = serde_json::from_str(&run.stdout).unwrap();
    assert_eq!([&report["requests"], &report["output_tokens"]], [2, 6]);
    assert_eq!(report["failures"].as_array().unwrap().len(), 4, "{report:#}");
    assert_eq!(run.stdout.matches("the stream broke").count(), 2, "{report:#}");
}

#[test]
fn a_stream_of_only_keep_alives_times_out_and_ends_the_run() {
    let mock = Mock::writing(|request, stream| {
        let start = if is_probe(request) { completion(request) } else { STREAM_HEAD.into() };
        stream.write_all(start.as_bytes()).unwrap();
        while stream.write_all(b":\n\n").is_ok() {
            thread::sleep(Duration::from_millis(50));
        }
    });
    let run = bench(&mock.url, "--clients 2 --chats 1000 --timeout 3").finish();
    assert_exit(&run, 1, &["2 of 2 requests failed", "3 s (--timeout)"]);
    assert!(run.stdout.contains("2 failed: the answer was not complete"), "{run:?}");
}
