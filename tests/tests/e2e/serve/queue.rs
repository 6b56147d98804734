//! How many requests, and how many bytes of them, may wait.

use std::net::TcpStream;

use crynux_tests::{Launch, Mode, Reply, Served, launcher};
use serde_json::json;

use super::rig::COMPLETIONS;
use crate::stand_ins::{Rig, wait_until};

/// `files` is the soft and the hard limit on open files. The rank is frozen, so requests stay.
fn frozen(rig: &Rig, files: &str, options: &[&str]) -> Served {
    let launch = Launch::of("prlimit").arg(format!("--nofile={files}")).arg(launcher());
    let launch = rig.with_stand_ins(launch.arg("serve").on_cpu(1), Mode::DeviceMap);
    let mut served =
        Served::start(rig.with_model(launch).args(["--step-timeout", "600"]).args(options));
    served.wait_until_ready();
    served.ranks()[0].freeze();
    served
}

fn send(served: &Served, padding: usize) -> TcpStream {
    let request = json!({"prompt": "w4", "max_tokens": 2, "stream": true});
    let body = request.to_string() + &" ".repeat(padding);
    served.send(&format!("POST {COMPLETIONS}"), &[], body.as_bytes())
}

fn fill(served: &Served, count: usize, padding: usize) -> Vec<Reply> {
    let replies = Vec::from_iter((0..count).map(|_| Reply::from(send(served, padding))));
    assert_eq!(replies.iter().position(|reply| reply.status != 200), None);
    replies
}

#[track_caller]
fn assert_full(served: &Served, padding: usize, cause: &str) {
    let reply = Reply::from(send(served, padding));
    assert_eq!(reply.status, 429);
    assert!(reply.text().contains(cause));
}

#[test]
fn the_default_queue_fills_whatever_the_soft_limit_on_files() {
    let rig = Rig::new(&[]);
    let served = frozen(&rig, "128:1024", &[]);
    let waiting = fill(&served, 256, 0);
    assert_full(&served, 0, "--max-queue");
    served.ranks()[0].signal(libc::SIGCONT);
    assert!(waiting.into_iter().all(|reply| reply.events().last().unwrap() == "[DONE]"));
    assert!(!served.launch.stderr().contains("ulimit"));
}

#[test]
fn a_queue_that_the_hard_limit_cuts_short_is_warned_of() {
    let rig = Rig::new(&[]);
    let log = frozen(&rig, "1024:1024", &["--max-queue", "1024"]).launch.stderr();
    assert!(log.contains("allows 512 requests at once, and --max-queue is 1024"), "{log}");
}

#[test]
fn large_bodies_fill_the_queue_by_their_bytes() {
    const LARGE: usize = (1 << 20) - 1000;
    let rig = Rig::new(&[]);
    let served = frozen(&rig, "1024:1024", &["--max-body-mib", "1"]);
    let mut waiting = fill(&served, 64, LARGE);
    assert_full(&served, LARGE, "--max-body-mib");
    let _small = fill(&served, 1, 0);
    waiting.pop();
    wait_until(|| Reply::from(send(&served, LARGE)).status == 200);
}
