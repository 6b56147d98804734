use std::collections::BTreeSet;
use std::fs;

use crynux_protocol::failure::FailureKind;
use crynux_tests::injection::{Fault, Injection, Moment};
use crynux_tests::{Launch, Mode, Reply, Served, Tiny, run_tasks_in};
use serde_json::{Value, json};

use crate::stand_ins::{Rig, assert_exit, wait_until};

const PROMPTS: [&str; 6] = ["w4", "w5", "w6", "w7", "w8", "w9"];

fn replicas_used(report: &Value) -> Vec<u64> {
    let tasks = report["tasks"].as_array().unwrap();
    tasks.iter().map(|task| task["replica"].as_u64().unwrap()).collect()
}

/// Three groups of one stand-in each.
fn three_replicas(rig: &Rig) -> Launch {
    rig.on_cpu(Mode::DeviceMap).option("--replicas", "3").option("--report", rig.path("report"))
}

fn quiet_results() -> Vec<Value> {
    let rig = Rig::new(&[]);
    rig.run_tasks(rig.on_cpu(Mode::DeviceMap), &PROMPTS).1
}

#[test]
fn any_replica_gives_the_bytes_of_transformers() {
    for (mode, size) in [(Mode::DeviceMap, 1), (Mode::TensorParallel, 2)] {
        let (tasks, expected) = Tiny::get().cases("llama", mode);
        let launch = Launch::run_on_cpu(2 * size).option("--replicas", "2");
        let run = run_tasks_in(launch, &tasks, size, mode);
        assert_eq!(run.outcomes, expected);
        assert_eq!(BTreeSet::from_iter(replicas_used(&run.report)), [0, 1].into());
    }
}

#[test]
fn a_task_goes_to_the_least_busy_group() {
    // No group ends a task before all have been assigned, since none can load.
    let stopped = |slot| Injection::always(slot, Moment::Load, Fault::Raise(libc::SIGSTOP));
    let rig = Rig::new(&[0, 1, 2].map(stopped));
    let serve = Launch::new("serve").on_cpu(3).option("--replicas", "3");
    let served = Served::start(rig.with_model(rig.with_stand_ins(serve, Mode::DeviceMap)));
    let request = |prompt| json!({"prompt": prompt, "max_tokens": 4}).to_string();
    let clients =
        PROMPTS.map(|it| served.send("POST /v1/completions", &[], request(it).as_bytes()));
    wait_until(|| served.get("/status").json()["tasks"]["in_flight"] == PROMPTS.len());
    for client in clients {
        let reply = std::thread::spawn(|| Reply::from(client).status);
        wait_until(|| {
            served.ranks().into_iter().for_each(|rank| rank.signal(libc::SIGCONT));
            reply.is_finished()
        });
        assert_eq!(reply.join().unwrap(), 200);
    }
    assert_eq!(rig.count("Token(0)"), [2, 2, 2]);
}

#[test]
fn a_fault_stays_in_its_group() {
    let rig = Rig::new(&[Injection::once(0, Moment::Token(5), Fault::Raise(libc::SIGKILL))]);
    let (finished, results) = rig.run_tasks(three_replicas(&rig), &PROMPTS);
    assert_eq!(results, quiet_results(), "{}", finished.stderr);
    assert_eq!(rig.count("Start")[0], 2);
    for event in ["Start", "Join"] {
        assert!(rig.count(event)[1..].iter().all(|&times| times <= 1), "{:?}", rig.journal());
    }
    assert_eq!(rig.count("Leave")[1..], [0, 0]);
}

#[test]
fn the_tasks_of_a_group_that_has_stopped_for_good_go_to_the_others() {
    let rig = Rig::new(&[Injection::always(0, Moment::Token(5), Fault::Raise(libc::SIGKILL))]);
    let launch = three_replicas(&rig).option("--max-restarts", "0");
    let (finished, results) = rig.run_tasks(launch, &PROMPTS);
    assert_eq!(results, quiet_results(), "{}", finished.stderr);
    assert!(finished.stderr.contains("replica 0 has stopped for good"), "{}", finished.stderr);
    assert!(!replicas_used(&rig.report()).contains(&0));
}

#[test]
fn tasks_fail_only_if_no_group_can_load_their_model() {
    let refusing = |slot| {
        Injection::always(slot, Moment::Load, Fault::fail(FailureKind::Configuration, "torn"))
    };
    let rig = Rig::new(&[0, 2].map(refusing));
    let (finished, results) = rig.run_tasks(three_replicas(&rig), &PROMPTS);
    assert_eq!(results, quiet_results(), "{}", finished.stderr);
    assert_eq!((replicas_used(&rig.report()), rig.count("Load")[0]), (vec![1; 6], 1));

    // The loads wait for the task, since one that came after their failure would try them again.
    let stopped = |slot| Injection::always(slot, Moment::Load, Fault::Raise(libc::SIGSTOP));
    let rig = Rig::new(&[[0, 1, 2].map(stopped), [0, 1, 2].map(refusing)].concat());
    let mut launch = rig.streaming(rig.on_cpu(Mode::DeviceMap).option("--replicas", "3")).start();
    launch.wait_until(|it| it.stderr().contains("1 CPU rank"));
    launch.wait_until(|it| {
        it.descendants().into_iter().for_each(|rank| rank.signal(libc::SIGCONT));
        it.stderr().matches("cannot load the model").count() == 3
    });
    assert_exit(&launch.finish(), 1, &["torn"]);
    assert_eq!(rig.count("Load"), [1; 3]);
}

#[test]
fn the_metrics_show_which_group_is_out() {
    let rig = Rig::new(&[Injection::always(0, Moment::Load, Fault::Raise(libc::SIGKILL))]);
    let serve = Launch::new("serve").on_cpu(2).args(["--replicas", "2", "--max-restarts", "0"]);
    let mut served = Served::start(rig.with_model(rig.with_stand_ins(serve, Mode::DeviceMap)));
    served.wait_until_ready();
    let metrics = served.get("/metrics").text();
    for line in [r#"{replica="0"} 0"#, r#"{replica="1"} 1"#, r#"rank_serving{rank="1"} 1"#] {
        assert!(metrics.contains(line), "{metrics}");
    }
}

#[test]
fn the_launcher_ends_once_every_group_has_stopped() {
    let dying = |slot| Injection::always(slot, Moment::Token(5), Fault::Raise(libc::SIGKILL));
    let rig = Rig::new(&[0, 1, 2].map(dying));
    let finished =
        rig.stream(rig.on_cpu(Mode::DeviceMap).args(["--replicas", "3", "--max-restarts", "0"]));
    assert_exit(&finished, 3, &["SIGKILL"]);
    assert!(!fs::exists(rig.path("report")).unwrap());
}

#[test]
fn groups_must_be_equal() {
    let rig = Rig::new(&[]);
    let finished = rig.stream(rig.on_cpu(Mode::DeviceMap).option("--replicas", "2"));
    assert_exit(&finished, 1, &["--replicas 2 does not divide 3 CPU ranks; use 1 or 3"]);
}
