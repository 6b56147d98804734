//! Frozen ranks hold requests in the queue for as long as a test needs.

use std::net::TcpStream;

use crynux_tests::{Launch, Reply, Served};
use serde_json::{Value, json};

use super::rig::*;

fn frozen(launch: Launch) -> Served {
    let mut served = Served::start(launch.args(["--step-timeout", "600"]));
    served.wait_until_ready();
    served.ranks().iter().for_each(|rank| rank.freeze());
    served
}

fn thaw(served: &Served) {
    served.ranks().iter().for_each(|rank| rank.signal(libc::SIGCONT));
}

fn streamed() -> Value {
    chat(json!({"stream": true}))
}

fn wait_for_log(served: &mut Served, text: &str, times: usize) {
    served.launch.wait_until(|launch| launch.stderr().matches(text).count() >= times);
}

#[test]
fn a_full_queue_answers_429_and_a_client_that_leaves_frees_its_place() {
    let mut served = frozen(launch("llama", 2).args(["--max-queue", "2", "--log", "debug"]));
    let [staying, leaving] = [(); 2].map(|()| served.post(CHAT, &streamed()));
    let refused = served.post(CHAT, &streamed());
    assert_eq!((refused.status, refused.header("retry-after")), (429, Some("1")));

    drop(leaving);
    wait_for_log(&mut served, "cancelled", 1);
    let body = chat(json!({})).to_string();
    let unstreamed = loop {
        let stream = served.send(&format!("POST {CHAT}"), &[], body.as_bytes());
        if is_queued(&served, &stream) {
            break stream;
        }
    };
    drop(unstreamed);
    wait_for_log(&mut served, "cancelled", 2);

    thaw(&served);
    assert_eq!(joined(&staying.events(), 0), content(&answer(&served, CHAT, &chat(json!({})))));
}

/// Waits until a second task is in flight, or the request has been refused.
fn is_queued(served: &Served, stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    while stream.peek(&mut [0]).is_err() {
        if served.get("/metrics").text().contains("tasks_in_flight 2\n") {
            return true;
        }
    }
    false
}

#[test]
fn a_client_that_does_not_read_holds_up_nobody() {
    let served = Served::start(launch("llama", 1).args(["--max-queue", "1"]));
    // Some megabytes, which is more than the sockets hold.
    let bulky =
        json!({"stream": true, "n": 16, "max_tokens": 400, "logprobs": true, "top_logprobs": 20});
    let unread = served.post(CHAT, &chat(bulky));
    while served.post(CHAT, &chat(json!({}))).status == 429 {
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    assert_eq!(unread.events().len(), 16 * 401 + 1);
}

#[test]
fn a_request_for_another_model_swaps_it_in() {
    let served = frozen(launch("llama", 2).option("--model", name("qwen3")));
    let (ranks, models) = (served.ranks(), ["llama", "qwen3", "llama", "qwen3"]);
    let ask = |model| served.post(CHAT, &chat(json!({"stream": true, "model": name(model)})));
    let replies = models.map(ask);
    thaw(&served);
    let texts = replies.map(|reply| joined(&reply.events(), 0));

    let alone = |model| content(&answer(&serve(model), CHAT, &chat(json!({})))).to_owned();
    let expected = [alone("llama"), alone("qwen3")];
    assert_eq!(texts[..], [expected.clone(), expected].concat());
    assert_eq!(served.ranks(), ranks);
}

#[test]
fn a_stream_does_not_notice_a_killed_rank() {
    let served = frozen(launch("llama", 2));
    let reply = served.post(CHAT, &streamed());
    served.ranks()[0].signal(libc::SIGKILL);
    thaw(&served);
    assert_eq!(joined(&reply.events(), 0), content(&answer(&served, CHAT, &chat(json!({})))));
}

#[test]
fn a_survivor_keeps_nothing_of_its_link_check() {
    /// Two of the check's large tensors, which is more than one huge page.
    const SLACK_BYTES: u64 = 3 << 20;
    // By chance glibc sometimes keeps all that was freed. This makes it always do so.
    let hoarding = "glibc.malloc.mmap_threshold=16777216:glibc.malloc.trim_threshold=1073741824";
    let served = Served::start(launch("llama", 2).env("GLIBC_TUNABLES", hoarding));
    answer(&served, CHAT, &chat(json!({})));
    let [survivor, victim] = served.ranks()[..] else { panic!("there should be two ranks") };
    let before = survivor.footprint().memory_bytes;

    victim.signal(libc::SIGKILL);
    answer(&served, CHAT, &chat(json!({})));
    assert!(served.ranks().contains(&survivor));
    let after = survivor.footprint().memory_bytes;
    assert!(after < before + SLACK_BYTES, "it grew from {before} to {after} bytes");
}

#[test]
fn sigterm_finishes_what_is_in_hand_and_takes_no_more() {
    let mut served = frozen(launch("llama", 2).args(["--drain-timeout", "600"]));
    let reply = served.post(CHAT, &streamed());
    served.launch.process().signal(libc::SIGTERM);
    wait_for_log(&mut served, "draining 1 request", 1);
    assert_eq!(served.post(CHAT, &streamed()).status, 503);
    assert_eq!((served.get("/ready").status, served.get("/health").status), (503, 200));

    thaw(&served);
    assert_eq!(reply.events().last().unwrap(), "[DONE]");
    assert_eq!(served.launch.finish().status.code(), Some(0));
}

fn last_error(reply: Reply) -> Value {
    reply.events().last().unwrap()["error"]["code"].clone()
}

#[test]
fn a_drain_that_runs_out_of_time_tells_its_clients() {
    let served = frozen(launch("llama", 1).args(["--drain-timeout", "0.1"]));
    let reply = served.post(CHAT, &streamed());
    served.launch.process().signal(libc::SIGTERM);
    assert_eq!(last_error(reply), "shutting_down");
    assert_eq!(served.launch.finish().status.code(), Some(0));
}

#[test]
fn a_halted_engine_tells_its_clients_and_exits_with_its_code() {
    let served = frozen(launch("llama", 1).args(["--max-restarts", "0"]));
    let reply = served.post(CHAT, &streamed());
    served.ranks()[0].signal(libc::SIGKILL);
    assert_eq!(last_error(reply), "engine_halted");
    assert_eq!(served.launch.finish().status.code(), Some(3));
}

#[test]
fn a_halt_during_the_drain_is_still_a_halt() {
    let mut served =
        frozen(launch("llama", 1).args(["--max-restarts", "0", "--drain-timeout", "600"]));
    let reply = served.post(CHAT, &streamed());
    served.launch.process().signal(libc::SIGTERM);
    wait_for_log(&mut served, "draining 1 request", 1);
    served.ranks()[0].signal(libc::SIGKILL);
    assert_eq!(last_error(reply), "engine_halted");
    assert_eq!(served.launch.finish().status.code(), Some(3));
}
