//! More connections than the server keeps open.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crynux_tests::{Launch, Mode, Reply, Served, launcher};
use serde_json::json;

use crate::stand_ins::{Rig, wait_until};

/// Below the 75 s after which idle connections end by themselves.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Half of them are for connections.
const DESCRIPTORS: usize = 128;
const COMPLETE: &str = "POST /v1/completions";
const BODY: &str = r#"{"prompt": "w4", "max_tokens": 8, "seed": 1}"#;

fn start(rig: &Rig) -> Served {
    let limit = Launch::of("prlimit").arg(format!("--nofile={DESCRIPTORS}")).arg(launcher());
    let launch = rig.with_stand_ins(limit.arg("serve").on_cpu(1), Mode::DeviceMap);
    let mut served = Served::start(rig.with_model(launch).option("--max-queue", "4"));
    served.wait_until_ready();
    served
}

/// Opens more connections than the server has descriptors, and sends `start` on each.
fn open_many(served: &Served, start: &str) -> Vec<TcpStream> {
    let open = |_| {
        let mut stream = TcpStream::connect_timeout(&served.address, TIMEOUT).unwrap();
        // The server may have closed it already.
        let _ = stream.write_all(start.as_bytes());
        stream
    };
    (0..DESCRIPTORS + 20).map(open).collect()
}

#[track_caller]
fn reply(stream: TcpStream) -> Reply {
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.peek(&mut [0]).expect("the server is locked");
    Reply::from(stream)
}

#[test]
fn idle_and_stalled_connections_lock_nobody_out() {
    let rig = Rig::new(&[]);
    let served = start(&rig);
    for start in [
        "",
        "GET /health HTTP/1.1\r\nHost: loc",
        "GET /health HTTP/1.1\r\n\r\n",
        "POST /v1/completions HTTP/1.1\r\nContent-Length: 1000\r\n\r\n{",
        "POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n",
    ] {
        let _connections = open_many(&served, start);
        assert_eq!(reply(served.send("GET /health", &[], b"")).status, 200, "{start}");
        assert_eq!(reply(served.send(COMPLETE, &[], BODY.as_bytes())).status, 200, "{start}");
    }
}

#[test]
fn an_active_request_outlasts_any_number_of_connections_and_its_rank_can_be_replaced() {
    let rig = Rig::new(&[]);
    let served = start(&rig);
    let quiet = reply(served.send(COMPLETE, &[], BODY.as_bytes())).json();
    let rank = served.ranks()[0];
    rank.freeze();
    let request = json!({"prompt": "w4", "max_tokens": 8, "seed": 1, "stream": true});
    let stream = served.post("/v1/completions", &request);
    let whole = served.send(COMPLETE, &[], BODY.as_bytes());
    wait_until(|| served.get("/metrics").text().contains("tasks_in_flight 2"));

    let mut connections = open_many(&served, "");
    connections[0].set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(connections[0].read(&mut [0]).unwrap(), 0);
    assert_eq!(reply(served.send("GET /health", &[], b"")).status, 200);
    rank.signal(libc::SIGKILL);
    assert_eq!(reply(whole).json()["choices"], quiet["choices"]);
    assert_eq!(stream.events().last().unwrap(), "[DONE]");
}

#[test]
fn uploads_that_stall_after_their_admission_leave_room_for_probes() {
    let rig = Rig::new(&[]);
    let served = start(&rig);
    let mut connections =
        open_many(&served, "POST /v1/tasks HTTP/1.1\r\nContent-Length: 2000000\r\n\r\n{");
    assert_eq!(reply(served.send("GET /health", &[], b"")).status, 200);
    // The first has its place in the queue, and gets a verdict on its body.
    connections[0].write_all(&vec![b' '; 1_999_999]).unwrap();
    assert_eq!(reply(connections.swap_remove(0)).status, 400);
}
