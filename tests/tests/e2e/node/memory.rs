//! How the two sides share fake cards, with stand-in ranks on both.

use std::thread;
use std::time::Duration;

use crynux_protocol::failure::FailureKind;
use crynux_tests::injection::{CARDS_FILE, Fault, Injection, Moment};
use crynux_tests::stand_in_node::Worker;
use crynux_tests::{Mode, Running, chat_task, launcher};
use serde_json::json;

use super::rig::{Rig, named, stop, wait_for_log};
use crate::stand_ins::{self, cards};

const ALL: u32 = 24_000;
/// The delegate's first task takes a second longer than the others.
const SLOW_LOAD: &str = r#"[ -e "$0.loaded" ] || { touch "$0.loaded"; sleep 1; }"#;

struct Machine {
    node: Rig,
    ours: stand_ins::Rig,
    _stock: stand_ins::Rig,
    launch: Running,
    worker: Worker,
}

impl Machine {
    /// The delegate's model leaves `free` MiB on each card, and `before` runs ahead of its tasks.
    fn start(injections: &[Injection], free: u32, before: &str, options: &[&str]) -> Self {
        let (node, ours, stock) =
            (Rig::new(), stand_ins::Rig::new(injections), stand_ins::Rig::new(&[]));
        let launch = ours.command_on_cards("node", Mode::DeviceMap);
        for (name, free) in [("unloaded", ALL), ("loaded", free)] {
            ours.write(name, cards(&[("ok", free); 3]) + "driver 580.95.05 13000\n");
        }
        let show = |state| {
            format!("cd '{}' && cp {state} next && mv next {CARDS_FILE}", ours.path("").display())
        };
        let (program, rank) = (launcher(), stock.path("rank"));
        let run = format!(
            "'{}' run --device cpu --rank-program '{}' \"$@\"",
            program.display(),
            rank.display()
        );
        node.write_script("run", &format!("{before}\n{run} && {}", show("loaded")));
        node.write_script("unload", &show("unloaded"));

        let launch = launch.option("--delegate", node.delegate()).args(options);
        let launch = launch.args(["--verify-tokens", "8", "--step-timeout", "600"]);
        let (launch, worker) = node.start(node.as_worker(launch, "inference"));
        Self { node, ours, _stock: stock, launch, worker }
    }

    /// Runs a task of four tokens, and says whether it ran natively.
    #[track_caller]
    fn run(&mut self, word: usize) -> bool {
        let model = self.ours.path("");
        let task =
            chat_task(model.to_str().unwrap(), &format!("w{word}"), json!({"max_new_tokens": 4}));
        let before = self.node.delegated().len();
        self.node.run(&mut self.worker, &word.to_string(), &task.to_string()).unwrap();
        self.node.delegated().len() == before
    }

    /// Its ranks outlive all but an unloading.
    fn delegate_is_loaded(&self) -> bool {
        !named(&self.launch, "sleep").is_empty()
    }

    fn wait_for_log(&mut self, words: &str, times: usize) {
        wait_for_log(&mut self.launch, words, times);
    }
}

#[test]
fn a_real_task_ends_a_replay_and_finds_the_delegate_warm() {
    let stall = Injection::once(0, Moment::Token(2), Fault::Print("stalling".into(), 1));
    let injections = [stall, Injection::once(0, Moment::Token(2), Fault::Stall)];
    let mut machine = Machine::start(&injections, ALL / 2, "", &[]);
    assert!(!machine.run(10));
    machine.wait_for_log("stalling", 1);
    let stalled = named(&machine.launch, "rank");
    assert!(!stalled.is_empty());

    assert!(!machine.run(11));
    assert!(named(&machine.launch, "rank").iter().all(|rank| !stalled.contains(rank)));
    machine.wait_for_log("now runs natively", 1);
    assert!(machine.run(12) && machine.delegate_is_loaded());
    assert_eq!(machine.node.read("frames").matches("worker_id").count(), 1);
    assert!(stop(machine.launch).contains("was interrupted"));
}

#[test]
fn a_delegate_that_leaves_no_room_is_unloaded_only_once_that_pays_back() {
    let mut machine = Machine::start(&[], 1, &format!("{SLOW_LOAD}; sleep 0.2"), &[]);
    assert!(!machine.run(10) && !machine.run(11));
    assert!(!machine.run(12));
    machine.wait_for_log("would not pay back yet", 1);
    assert!(machine.delegate_is_loaded() && machine.ours.journal()[0].is_empty());
    // Enough is kept for a pass, so later prompts are not.
    assert_eq!(machine.node.kept().len(), 2);

    for word in 13..60 {
        if machine.launch.stderr().contains("a longer pause") || machine.run(word) {
            break;
        }
        // An idle worker looks for replays four times a second.
        thread::sleep(Duration::from_millis(300));
    }
    machine.wait_for_log("now runs natively", 1);
    assert!(machine.run(9) && !machine.delegate_is_loaded());
    assert_eq!(stop(machine.launch).matches("a model was unloaded").count(), 1);
}

#[test]
fn a_delegate_that_loads_too_slowly_for_a_deadline_is_never_unloaded_for_a_replay() {
    let mut machine = Machine::start(&[], 1, SLOW_LOAD, &["--max-cold-start", "0.1"]);
    assert!((10..13).all(|word| !machine.run(word)));
    machine.wait_for_log("--max-cold-start", 1);
    assert!(machine.delegate_is_loaded() && machine.ours.journal()[0].is_empty());
    stop(machine.launch);
}

#[test]
fn ranks_that_fail_beside_the_delegate_halt_nothing_and_share_no_more() {
    let refusal = Fault::fail(FailureKind::Configuration, "the card is in exclusive mode");
    let mut machine =
        Machine::start(&[Injection::once(0, Moment::Open, refusal)], ALL / 2, "", &[]);
    assert!(!machine.run(10));
    machine.wait_for_log("from now on the delegate is unloaded before a native task", 1);
    assert!(!machine.run(11));
    assert!(!stop(machine.launch).contains("goes to the delegate: the engine has halted"));
}
