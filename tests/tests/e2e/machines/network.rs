//! What crosses the network between two launchers, as a proxy between them sees it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crynux_tests::{Launch, Mode, Served};
use serde_json::json;

use super::rendezvous::{Rendezvous, SECRET};
use crate::stand_ins::{Rig, assert_recovered, wait_until};

#[derive(Clone, Copy)]
enum Damage {
    ChangeAByte,
    Repeat,
}

#[derive(Default)]
struct Tape {
    /// One for each direction of each connection.
    recordings: Vec<Vec<u8>>,
    /// For the next bytes from the leader, and from the follower.
    damage: [Option<Damage>; 2],
}

/// Returns where a follower reaches `leader` through it.
fn proxy(leader: &Rendezvous, tape: &Arc<Mutex<Tape>>) -> Rendezvous {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, leader, tape) = (listener.local_addr().unwrap(), leader.0.clone(), tape.clone());
    thread::spawn(move || {
        for follower in listener.incoming().flatten() {
            let Ok(leader) = TcpStream::connect(&leader) else { continue };
            for (direction, ends) in [[&leader, &follower], [&follower, &leader]].iter().enumerate()
            {
                let ([from, to], tape) = (ends.map(|end| end.try_clone().unwrap()), tape.clone());
                thread::spawn(move || forward(from, to, direction, &tape));
            }
        }
    });
    Rendezvous(address.to_string())
}

fn forward(mut from: TcpStream, mut to: TcpStream, direction: usize, tape: &Mutex<Tape>) {
    let index = {
        let recordings = &mut tape.lock().unwrap().recordings;
        recordings.push(Vec::new());
        recordings.len() - 1
    };
    let mut buffer = vec![0; 1 << 16];
    while let Ok(size @ 1..) = from.read(&mut buffer) {
        let (mut bytes, mut tape) = (buffer[..size].to_vec(), tape.lock().unwrap());
        tape.recordings[index].extend(&bytes);
        match tape.damage[direction].take() {
            Some(Damage::ChangeAByte) => bytes[0] ^= 1,
            Some(Damage::Repeat) => bytes.extend_from_within(..),
            None => {}
        }
        drop(tape);
        if to.write_all(&bytes).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}

fn launch(rig: &Rig, command: &str) -> Launch {
    rig.with_stand_ins(Launch::new(command).on_cpu(1), Mode::TensorParallel)
}

#[test]
fn a_recording_holds_no_prompt_name_or_secret() {
    // In a frame each of these tokens is one byte.
    let prompt = [41, 7, 58, 23, 19, 36, 50, 12];
    let (rig, rendezvous, tape) = (Rig::new(&[]), Rendezvous::new(), Arc::default());
    let run = || {
        let words = prompt.map(|token| format!("w{token}")).join(" ");
        rig.with_model(launch(&rig, "run")).args(["--prompt", &words, "--max-new-tokens", "4"])
    };
    let second = proxy(&rendezvous, &tape).machine(1, run()).start();
    rendezvous.machine(0, run()).succeeds();
    assert!(second.finish().status.success());
    assert_eq!(rig.count("Token(3)"), [1, 1, 0]);

    let recorded = tape.lock().unwrap().recordings.concat();
    let holds = |bytes: &[u8]| recorded.windows(bytes.len()).any(|window| window == bytes);
    let sought = [b"crynux-launch", &prompt[..], b"hostname", b"safetensors", SECRET.1.as_bytes()];
    assert_eq!(sought.map(holds), [true, false, false, false, false]);
}

#[test]
fn a_changed_or_repeated_byte_ends_the_link_and_the_next_one_serves() {
    let (rig, rendezvous, tape) = (Rig::new(&[]), Rendezvous::new(), Arc::default());
    let serve = || rig.with_model(launch(&rig, "serve"));
    let second = proxy(&rendezvous, &tape).machine(1, serve()).start();
    let mut served = Served::start(rendezvous.machine(0, serve()));
    let request = json!({"prompt": "w4", "max_tokens": 8, "seed": 1});
    let before = served.post("/v1/completions", &request).json()["choices"].take();
    assert!(before.is_array());

    let mut returns = 0;
    for direction in [0, 1] {
        for (earlier, damage) in [Damage::ChangeAByte, Damage::Repeat].into_iter().enumerate() {
            tape.lock().unwrap().damage[direction] = Some(damage);
            returns += 1;
            wait_until(|| served.launch.stderr().matches("is back").count() == returns);
            served.wait_until_ready();
            let log = [&second, &served.launch][direction].stderr();
            assert!(log.matches("a frame was altered in transit").count() > earlier, "{log}");
        }
    }
    assert_eq!(served.post("/v1/completions", &request).json()["choices"], before);
}

#[test]
fn connections_that_say_nothing_keep_no_follower_out() {
    let (rig, rendezvous) = (Rig::new(&[]), Rendezvous::new());
    let machine = |number| rig.streaming(rendezvous.machine(number, launch(&rig, "run")));
    let mut first = machine(0).start();
    first.wait_until(|it| it.stderr().contains("waiting on"));
    let _silent: Vec<_> = (0..100).map(|_| TcpStream::connect(&rendezvous.0).unwrap()).collect();
    let second = machine(1).finish();
    assert!(second.status.success() && !second.stderr.contains("waiting for"), "{second:?}");
    assert_recovered(&first.finish(), &[]);
}
