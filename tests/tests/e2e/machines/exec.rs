use crynux_tests::{Launch, Running};

use super::rendezvous::Rendezvous;
use crate::stand_ins::assert_exit;

/// The first machine has one rank, and the second has two.
fn start(rendezvous: &Rendezvous, number: usize, restarts: u32, script: &str) -> Running {
    let launch = rendezvous.machine(number, Launch::exec_on_cpu(number + 1));
    launch.option("--max-restarts", restarts.to_string()).args(["--", "sh", "-c", script]).start()
}

#[test]
fn each_rank_learns_its_place_among_all_machines() {
    let script = "echo $RANK $LOCAL_RANK $GROUP_RANK $LOCAL_WORLD_SIZE $WORLD_SIZE $MASTER_ADDR $MASTER_PORT";
    let rendezvous = Rendezvous::new();
    let [first, second] = [0, 1].map(|it| start(&rendezvous, it, 0, script)).map(Running::finish);
    assert!(first.status.success() && second.status.success(), "{first:?} {second:?}");
    let port = first.stdout.strip_prefix("[rank 0] 0 0 0 1 3 127.0.0.1 ").unwrap();
    let mut lines: Vec<_> = second.stdout.split_inclusive('\n').collect();
    lines.sort_unstable();
    let wanted =
        ["[rank 1] 1 0 1 2 3", "[rank 2] 2 1 1 2 3"].map(|it| format!("{it} 127.0.0.1 {port}"));
    assert_eq!(lines, wanted);
}

#[test]
fn a_failure_on_one_machine_ends_all_with_its_code() {
    let (rendezvous, script) = (Rendezvous::new(), "[ $RANK != 2 ] || exit 7; exec sleep 900");
    for machine in [0, 1].map(|it| start(&rendezvous, it, 0, script)) {
        assert_exit(&machine.finish(), 7, &["rank 2 exited with code 7"]);
    }
}

#[test]
fn every_rank_gets_one_signal_and_time_to_save_its_work() {
    let script =
        "trap 'sleep 0.$RANK; echo saved; exit' TERM; echo ready; while :; do sleep 0.1; done";
    for (signal, signalled) in [(libc::SIGTERM, 1), (libc::SIGTERM, 2), (libc::SIGKILL, 1)] {
        let rendezvous = Rendezvous::new();
        let mut machines = [0, 1].map(|it| start(&rendezvous, it, 0, script));
        for (number, machine) in machines.iter_mut().enumerate() {
            machine.wait_until(|it| it.stdout().matches("ready").count() == number + 1);
        }
        machines[..signalled].iter().for_each(|machine| machine.process().signal(signal));
        machines[1].wait_until(|it| it.stdout().matches("saved").count() == 2);
        if signal == libc::SIGTERM {
            assert_eq!(machines.map(|it| it.finish().status.code()), [Some(143); 2]);
        }
    }
}

#[test]
fn all_start_again_when_a_lost_machine_is_back() {
    let script = "echo attempt $TORCHELASTIC_RESTART_COUNT; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || exec sleep 900";
    let rendezvous = Rendezvous::new();
    let [mut first, mut second] = [0, 1].map(|it| start(&rendezvous, it, 1, script));
    first.wait_until(|it| !it.stdout().is_empty());
    second.wait_until(|it| it.stdout().lines().count() == 2);
    second.process().signal(libc::SIGKILL);
    second.finish();

    let second = start(&rendezvous, 1, 1, script).finish();
    assert_eq!(second.stdout.matches("attempt 1").count(), 2, "{second:?}");
    let first = first.finish();
    assert!(first.status.success(), "{first:?}");
    assert_eq!(first.stdout, "[rank 0] attempt 0\n[rank 0] attempt 1\n");
}
