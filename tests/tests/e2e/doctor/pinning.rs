//! The CPUs that processes really get, as the kernel reports them.

use std::fs;

use crynux_tests::{Launch, Process, launcher};
use serde_json::json;

use super::rig::{Rig, assert_finding, column};

/// Two CPUs that this process may use. With only one, no pinning could be seen.
fn two_cpus() -> [usize; 2] {
    let list = Process::current().status("Cpus_allowed_list").unwrap();
    let mut cpus = list.split(',').flat_map(|run| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        first.parse().unwrap()..=last.parse::<usize>().unwrap()
    });
    [(); 2].map(|()| cpus.next().expect("two CPUs are allowed"))
}

/// The cards' nodes hold: one of the launcher's CPUs, the other, both, neither; the last is unknown.
fn five_cards([a, b]: [usize; 2]) -> Rig {
    let nodes = format!(
        "numa GPU-a 1 {b} 1023\nnuma GPU-b 0 {a}\nnuma GPU-c 0 {a} {b}\nnuma GPU-d 2 1022 1023"
    );
    Rig::new(5, &nodes, &[])
}

fn confined_to([a, b]: [usize; 2]) -> Launch {
    Launch::of("taskset").option("-c", format!("{a},{b}")).arg(launcher())
}

fn expected([a, b]: [usize; 2]) -> [String; 5] {
    let both = format!("{a}{}{b}", if b == a + 1 { '-' } else { ',' });
    [b.to_string(), a.to_string(), both.clone(), both.clone(), both]
}

fn recorded(rig: &Rig, file: String) -> String {
    fs::read_to_string(rig.path(&file)).unwrap().split_whitespace().last().unwrap().into()
}

#[test]
#[ignore = "needs two CPUs"]
fn ranks_run_on_the_allowed_cpus_of_their_cards_node() {
    let cpus @ [a, b] = two_cpus();
    let rig = five_cards(cpus);
    // The copies have tests of their own.
    fs::remove_file(rig.path("real-rank")).unwrap();
    let doctor = rig.on_stubs(confined_to(cpus)).arg("doctor");
    let report = doctor.option("--rank-program", rig.path("rank")).json();
    let seen = ['a', 'b', 'c', 'd', 'e'].map(|id| recorded(&rig, format!("cpus-of-GPU-{id}")));
    assert_eq!(seen, expected(cpus));

    let pinned = json!([b.to_string(), a.to_string(), null, null, null]);
    assert_eq!(column(&report["ranks"], "pinned_to"), pinned);
    assert_eq!(report["cards"][3]["numa"], json!({"id": 2, "cpus": "1022-1023"}));
    assert_finding(&report, "warning", "GPU 3 is near CPUs 1022-1023", "taskset");
}

#[test]
#[ignore = "needs two CPUs"]
fn exec_pins_its_processes_alike() {
    let cpus = two_cpus();
    let rig = five_cards(cpus);
    let script = r#"grep Cpus_allowed_list /proc/self/status > "$0-$RANK""#;
    let exec = rig.on_stubs(confined_to(cpus)).args(["exec", "--", "sh", "-c", script]);
    exec.arg(rig.path("rank")).succeeds();
    assert_eq!([0, 1, 2, 3, 4].map(|rank| recorded(&rig, format!("rank-{rank}"))), expected(cpus));
}
