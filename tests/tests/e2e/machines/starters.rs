//! One command on two machines gives the bytes that it gives on one.

use crynux_tests::{Launch, Mode, Tiny, launcher, run_tasks_in, workspace};

use super::rendezvous::{Rendezvous, SECRET};
use crate::stand_ins::{Rig, assert_recovered};

/// `starter` runs two launchers of one stand-in each.
fn streams_as_one_launcher_does(starter: Launch) {
    let rig = Rig::new(&[]);
    let launch = starter.env(SECRET.0, SECRET.1).arg(launcher()).arg("run").on_cpu(1);
    let launch = launch.option("--rendezvous", Rendezvous::new().0);
    let finished = rig.stream(rig.with_stand_ins(launch, Mode::TensorParallel));
    assert_recovered(&finished, &["has connected"]);
    let ranks = rig.report()["ranks"].take();
    assert!(ranks[0]["machine"].is_null(), "{ranks}");
    assert!(ranks[1]["machine"].as_str().unwrap().starts_with("machine 1 ("), "{ranks}");
    assert_eq!(rig.count("Token(11)"), [1, 1, 0]);
}

#[test]
#[ignore = "needs mpirun"]
fn mpirun_starts_one_group() {
    let options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"];
    // It starts nothing on another host, so it needs no ssh.
    let mpirun = Launch::of("mpirun").env("OMPI_MCA_plm_rsh_agent", "false");
    streams_as_one_launcher_does(mpirun.env("OMPI_MCA_oob_tcp_if_include", "lo").args(options));
}

#[test]
fn torchrun_starts_one_group() {
    let torchrun = Launch::of(workspace().join("scripts/python"));
    let torchrun = torchrun.args(["-m", "torch.distributed.run", "--nproc-per-node", "2"]);
    let store = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"];
    let torchrun = torchrun.args(store).option("--local-addr", "127.0.0.1");
    streams_as_one_launcher_does(torchrun.arg("--no-python"));
}

#[test]
fn real_ranks_of_two_launchers_give_the_bytes_of_transformers() {
    for mode in [Mode::TensorParallel, Mode::DeviceMap] {
        let (rendezvous, (tasks, expected)) = (Rendezvous::new(), Tiny::get().cases("llama", mode));
        let run = |number| rendezvous.machine(number, Launch::run_on_cpu(1));
        let second = run(1).option("--task", &tasks[0]).start();
        assert_eq!(run_tasks_in(run(0), &tasks, 2, mode).outcomes, expected);
        let second = second.finish();
        assert!(second.status.success() && second.stdout.is_empty(), "{second:?}");
    }
}
