//! The launcher shares a machine: with other launchers, and within its share of the processor.

use std::thread;
use std::time::Duration;

use crynux_protocol::job::Job;
use crynux_tests::{
    CpuGroup, Launch, Mode, Process, SMOLLM2, fetch, holds_within, launcher, shallow_smollm2,
};

fn story(launch: Launch) -> Launch {
    let launch = launch.option("--prompt", "Write a long story about a lighthouse.");
    launch.option("--dtype", "float32").option("--max-new-tokens", "24")
}

#[test]
fn two_launchers_run_at_once() {
    fetch(SMOLLM2);
    let launch = || story(Launch::run_on_cpu(3).option("--mode", "tensor-parallel")).start();
    let (mut first, second) = (launch(), launch());
    // The first holds all that it has until the second is done.
    first.wait_until(|run| !run.stdout().is_empty());
    first.process().freeze();
    let second = second.finish();
    first.process().signal(libc::SIGCONT);
    let first = first.finish();
    for run in [&first, &second] {
        assert!(run.status.success() && !run.stderr.contains("restart"), "{}", run.stderr);
    }
    assert_eq!(first.stdout, second.stdout);
}

#[test]
fn ranks_on_one_core_compute_on_one_thread() {
    fetch(SMOLLM2);
    let allowed = Process::current().status("Cpus_allowed_list").unwrap();
    let core = allowed.split([',', '-']).next().unwrap();
    let launch = Launch::of("taskset").args(["--cpu-list", core]).arg(launcher());
    let launch = launch.args(["run", "--device", "cpu"]).env("OMP_NUM_THREADS", "16");
    let mut run = story(launch).start();
    run.wait_until(|run| !run.stdout().is_empty());
    run.process().freeze();
    let [rank] = run.descendants()[..] else { panic!("expected one rank") };
    assert_eq!(rank.variable("OMP_NUM_THREADS").as_deref(), Some("1"));
    // Control, heartbeat, compute and reporter, with no pool beside them.
    assert!(rank.footprint().threads <= 4, "{:?}", rank.footprint());
}

#[test]
fn idle_ranks_sleep() {
    let group = CpuGroup::start(3, Mode::TensorParallel, Duration::from_secs(60));
    let llm = group.open(shallow_smollm2());
    group.engine.submit(&llm.model, Job::greedy(vec![1, 2, 3], 2)).unwrap().wait().unwrap();

    let ranks = group.ranks();
    let used = || ranks.iter().map(|rank| rank.cpu_time()).sum::<Duration>();
    // However loaded the machine, a spinning rank gets more than this, and a sleeping one less.
    let has_a_quiet_second = holds_within(Duration::from_secs(30), Duration::ZERO, || {
        let before = used();
        thread::sleep(Duration::from_secs(1));
        used() - before < Duration::from_millis(10)
    });
    assert!(has_a_quiet_second);
}
