//! Requests that are small to send and large to hold, with 1 GB for each process.

use base64::prelude::{BASE64_STANDARD, Engine};
use crynux_tests::{Launch, Reply, Served, Tiny, chat_task, launcher};
use serde_json::{Value, json};

use super::rig::*;
use crate::stand_ins::wait_until;

fn capped(command: &str) -> Launch {
    Launch::of("prlimit").arg("--data=1000000000").arg(launcher()).arg(command).on_cpu(1)
}

fn at_once(count: usize, request: impl Fn() -> u16 + Sync) -> Vec<u16> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|_| scope.spawn(&request)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Seven blank pictures in a few kilobytes. Each becomes 17 tiles, and all of them 94 MB.
fn chat_with_pictures(changes: Value) -> Value {
    let mut file = Vec::new();
    let writer = png::Encoder::new(&mut file, 640, 640).write_header();
    writer.unwrap().write_image_data(&[200; 640 * 640]).unwrap();
    let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file));
    let content = vec![json!({"type": "image_url", "image_url": {"url": url}}); 7];
    let mut request = chat(changes);
    request["messages"][0]["content"] = content.into();
    request
}

#[test]
fn queued_images_stay_encoded_until_their_turn() {
    let launch = capped("serve").option("--model", Tiny::made_by("vision").model("full-tiles"));
    let mut served = Served::start(launch.args(["--step-timeout", "600"]));
    served.wait_until_ready();
    let ranks = served.ranks();
    ranks[0].freeze();
    let request = chat_with_pictures(json!({"stream": true, "max_tokens": 2}));
    let mut queued = Vec::from_iter((0..30).map(|_| served.post(CHAT, &request)));
    assert!(queued.iter().all(|reply| reply.status == 200));

    queued.truncate(3);
    ranks[0].signal(libc::SIGCONT);
    for reply in queued {
        assert_eq!(reply.events().last().unwrap(), "[DONE]");
    }
    assert_eq!(served.ranks(), ranks);
}

#[test]
fn ranks_that_die_while_pixels_are_on_their_way_leave_none_in_the_launcher() {
    let launch = capped("serve").option("--model", Tiny::made_by("vision").model("full-tiles"));
    let mut served = Served::start(launch.args(["--step-timeout", "5"]));
    served.wait_until_ready();
    let launcher = served.launch.process();
    let (quiet, job_bytes) = (launcher.footprint().memory_bytes, 90 << 20);
    let holds_a_job = || launcher.footprint().memory_bytes > quiet + job_bytes / 2;

    // It is killed for being stopped, with the pixels waiting to be read.
    served.ranks()[0].freeze();
    let reply = served.post(CHAT, &chat_with_pictures(json!({"stream": true, "max_tokens": 2})));
    assert_eq!(reply.events().last().unwrap(), "[DONE]");
    wait_until(|| !holds_a_job());
}

#[test]
fn bodies_of_many_small_values_are_refused_before_they_are_parsed() {
    let served = Served::start(capped("serve").option("--model", name("llama")));
    let messages = vec![r#"{"role":"user","content":"a"}"#; 490_000].join(",");
    let body = format!(r#"{{"model":{:?},"messages":[{messages}]}}"#, name("llama"));
    for path in [CHAT, "/v1/tasks"] {
        let send = || served.send(&format!("POST {path}"), &[], body.as_bytes());
        assert_eq!(at_once(10, || Reply::from(send()).status), [413; 10]);
    }
    answer(&served, CHAT, &chat(json!({})));
}

#[test]
fn a_prompt_far_past_the_context_is_refused_without_tokenising_it_all() {
    let prompt = "A b, c. ".repeat(1_000_000);
    let task = chat_task(&name("llama"), &prompt, json!({}));
    capped("run").option("--task", "-").stdin(task.to_string()).fails_with(&["past the context"]);

    // Its context is so long that the prompt's bytes alone do not rule it out.
    let launch = capped("serve").option("--model", name("llama")).option("--context", "262144");
    let served = Served::start(launch);
    let request = chat(json!({"messages": [{"role": "user", "content": prompt}]}));
    assert_eq!(served.post(CHAT, &request).json()["error"]["code"], "context_length_exceeded");
}
