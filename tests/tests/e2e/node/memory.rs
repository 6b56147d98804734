//! How the two sides share fake cards, with stand-in ranks on both.

use std::thread;
use std::time::Duration;

use crynux_protocol::failure::FailureKind;
use crynux_tests::injection::{CARDS_FILE, Fault, Injection, Moment};
use crynux_tests::stand_in_node::Worker;
use crynux_tests::{Mode, Running, chat_task, launcher};
use serde_json::{Value, json};

use super::rig::{Rig, named, stop, wait_for_log};
use crate::stand_ins::{self, cards};

const ALL: u32 = 24_000;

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
        self.run_with(word, json!({"max_new_tokens": 4}))
    }

    #[track_caller]
    fn run_with(&mut self, word: usize, settings: Value) -> bool {
        let task = chat_task(self.ours.path("").to_str().unwrap(), &format!("w{word}"), settings);
        let before = self.node.delegated().len();
        self.node.run(&mut self.worker, &word.to_string(), &task.to_string()).unwrap();
        self.node.delegated().len() == before
    }

    /// Sends tasks while the replays lack them, and pauses otherwise, however slow the machine.
    /// A task can meet a replay that has just begun, which then lacks tasks again.
    fn run_until_verified(&mut self) {
        for word in (10..60).cycle().take(1000) {
            let log = self.launch.stderr();
            if log.contains("now runs natively") {
                return;
            }
            let latest = |lines: &[&str]| lines.iter().filter_map(|it| log.rfind(it)).max();
            if latest(&["a longer pause", "a model was unloaded", "agrees with"])
                <= latest(&["was interrupted", "would not pay back"])
            {
                self.run(word);
            }
            // An idle worker looks for replays four times a second.
            thread::sleep(Duration::from_millis(300));
        }
        panic!("it was never verified:\n{}", self.launch.stderr());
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
    let mut machine = Machine::start(&[], 1, "", &[]);
    machine.run_until_verified();
    assert!(machine.run(9) && !machine.delegate_is_loaded());
    let log = stop(machine.launch);
    let (before, after) = log.split_once("a model was unloaded").unwrap();
    // Two tasks are enough for a pass, and only later ones can show what it would gain.
    assert!(before.contains("task \"12\" succeeded") && !before.contains("agrees with"), "{log}");
    assert_eq!(after.matches("agrees with").count(), 2, "{log}");
}

#[test]
fn the_two_sides_do_not_take_turns_with_one_model() {
    let slow_load = r#"[ ! -e "$0.slow" ] || { rm "$0.slow"; sleep 2; }"#;
    let mut machine = Machine::start(&[], 1, slow_load, &[]);
    machine.run_until_verified();
    // Taking turns would be right if a load cost nothing.
    machine.node.write_script("run.slow", "");
    for word in 1..4 {
        assert!(!machine.run_with(word, json!({"max_new_tokens": 4, "unknown": 1})));
        assert!(!machine.run(word));
    }
    assert!((20..60).cycle().any(|word| machine.run(word)));
    assert!(stop(machine.launch).contains("a recent task has needed it there"));
}

#[test]
fn a_delegate_that_loads_too_slowly_for_a_deadline_is_never_unloaded_for_a_replay() {
    let slow_load = r#"[ -e "$0.loaded" ] || { touch "$0.loaded"; sleep 2; }"#;
    let mut machine = Machine::start(&[], 1, slow_load, &["--max-cold-start", "0.1"]);
    assert!((10..19).all(|word| !machine.run(word)));
    machine.wait_for_log("cannot be verified now", 1);
    assert!(machine.delegate_is_loaded() && machine.ours.journal()[0].is_empty());
    // Enough is kept for a pass, so later prompts are not.
    assert_eq!(machine.node.kept().len(), 2);
    machine.run(19);
    let log = stop(machine.launch);
    let summary = log.lines().find(|line| line.contains("0 of the last 10 tasks")).unwrap();
    assert!(summary.contains("--max-cold-start"), "{summary}");
}

#[test]
fn a_delegate_that_holds_older_files_of_a_model_loads_them_again() {
    let mut machine = Machine::start(&[], 1, "", &["--no-self-verify"]);
    let connections = |machine: &Machine| machine.node.read("frames").matches("worker_id").count();
    assert!(!machine.run(10) && !machine.run(11) && connections(&machine) == 1);
    machine.ours.write("generation_config.json", "{}");
    assert!(!machine.run(12) && connections(&machine) == 2);
    stop(machine.launch);
}

#[test]
fn ranks_that_fail_beside_the_delegate_halt_nothing_and_share_no_more() {
    let refusal = Fault::fail(FailureKind::Configuration, "the card is in exclusive mode");
    let mut machine =
        Machine::start(&[Injection::once(0, Moment::Open, refusal)], ALL / 2, "", &[]);
    assert!(!machine.run(1));
    machine.wait_for_log("from now on the delegate is unloaded before a native task", 1);
    machine.run_until_verified();
    assert!(machine.run(9) && !machine.delegate_is_loaded());
    stop(machine.launch);
}
