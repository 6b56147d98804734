//! The command lines of torchrun, vLLM and llama.cpp work with `exec` and `serve`.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crynux_tests::{Launch, Running};

use crate::machines::rendezvous::{Rendezvous, SECRET};
use crate::stand_ins::{Rig, assert_exit};

const SCRIPT: &str = r#"#!/bin/echo direct
import os, sys
names = "RANK WORLD_SIZE MASTER_ADDR MASTER_PORT ROLE_NAME TORCHELASTIC_RUN_ID"
print(*map(os.environ.get, names.split()), *sys.argv[1:])
"#;

fn with_script() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("train.py");
    fs::write(&script, SCRIPT).unwrap();
    fs::set_permissions(script, Permissions::from_mode(0o755)).unwrap();
    folder
}

fn exec(folder: &Path, line: &str) -> Launch {
    Launch::new("exec").env("CRYNUX_LAUNCH_DEVICE", "cpu").within(folder).args(line.split(' '))
}

fn free_port() -> u16 {
    Rendezvous::new().0.rsplit(':').next().unwrap().parse().unwrap()
}

#[test]
fn a_script_or_a_module_runs_in_python_with_its_own_options() {
    let (folder, port) = (with_script(), free_port());
    let exec = |line: &str| exec(folder.path(), line);
    let options = format!(
        "--nproc_per_node=3 --nnodes=1:1 --node_rank 0 --master_addr localhost --master_port \
         {port} --max_restarts 1 --rdzv_id job --role trainer --local_ranks_filter 2"
    );
    for program in ["train.py", "-m train"] {
        let launch = exec(&format!("{options} {program} --log x --nproc_per_node -m -- y"));
        assert_eq!(
            launch.env("CRYNUX_LAUNCH_RANKS", "1").succeeds(),
            format!("[rank 2] 2 3 localhost {port} trainer job --log x --nproc_per_node -m -- y\n")
        );
    }
    for line in ["--no_python ./train.py a", "-- ./train.py a"] {
        assert_eq!(exec(line).succeeds(), "[rank 0] direct ./train.py a\n");
    }
    let under_srun = exec("--standalone train.py").env("SLURM_STEP_NUM_TASKS", "2");
    assert_eq!(under_srun.env("PYTHON_EXEC", "echo").succeeds(), "[rank 0] -u train.py\n");

    let _taken = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let refused = exec(&format!("--master-port {port} train.py"));
    refused.fails_with(&[&format!("--master-port {port}"), "in use"]);
    assert_exit(&exec("--nproc_per_node 1 -- train.py").finish(), 127, &["drop the --"]);
    let hidden = exec("--nproc_per_node 2 --local-ranks-filter 5 true").finish();
    assert!(hidden.status.success() && hidden.stderr.contains("no output is shown"), "{hidden:?}");
    assert_exit(&exec("--log_dir logs train.py").finish(), 2, &["--log_dir is not supported"]);
}

#[test]
fn nproc_per_node_counts_gpus_or_cores() {
    let ranks = |launch: Launch, word| {
        launch.args(["--nproc-per-node", word, "echo"]).succeeds().lines().count()
    };
    let (rig, cores) = (Rig::new(&[]), std::thread::available_parallelism().unwrap().get().min(64));
    for (word, wanted) in [("gpu", 3), ("auto", 3), ("2", 2), ("cpu", cores)] {
        assert_eq!(ranks(rig.on_cards_as("exec"), word), wanted, "{word}");
    }
    let without_gpus = || Launch::new("exec").env("CUDA_VISIBLE_DEVICES", "");
    assert_eq!(ranks(without_gpus(), "auto"), cores);
    assert_eq!(
        without_gpus().args(["--nproc-per-node=gpu", "echo"]).finish().status.code(),
        Some(1)
    );
}

#[test]
fn two_machines_meet_by_the_master_s_address_and_port() {
    let folder = with_script();
    let port = loop {
        let port = free_port() - 100;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            break port;
        }
    };
    let start = |number| {
        let line = format!(
            "--nnodes 2 --node_rank {number} --nproc_per_node 1 --master_addr 127.0.0.1 \
             --master_port {port} --rdzv_id job train.py"
        );
        exec(folder.path(), &line).env(SECRET.0, SECRET.1).start()
    };
    for (rank, machine) in [0, 1].map(start).map(Running::finish).iter().enumerate() {
        let wanted = format!("[rank {rank}] {rank} 2 127.0.0.1 {port} default job\n");
        assert_eq!(machine.stdout, wanted, "{}", machine.stderr);
    }
}

#[test]
fn serve_takes_vllm_s_command_line_over_its_variables() {
    let (rig, port) = (Rig::new(&[]), free_port());
    let options =
        format!("--port {port} -tp 2 --data_parallel_size=2 --max-model-len 0.1k --jinja");
    let mut launch = Launch::new("serve")
        .arg(rig.path(""))
        .args(options.split(' '))
        .args(["--device", "cpu"])
        .option("--rank-program", rig.path("rank"))
        .env("CRYNUX_LAUNCH_MODEL", "/no/such/model")
        .env("CRYNUX_LAUNCH_LISTEN", "127.0.0.2:1")
        .env("CRYNUX_LAUNCH_RANKS", "1")
        .start();
    launch.wait_until(|it| it.stderr().contains(&format!("listening on http://127.0.0.2:{port}")));
    let address = ([127, 0, 0, 2], port).into();
    let mut served = crynux_tests::Served { launch, address, url: String::new() };
    served.wait_until_ready();
    served.launch.wait_until(|it| it.descendants().len() == 4);
    assert_eq!(served.get("/v1/models").json()["data"][0]["max_model_len"], 100);
    let log = served.launch.stderr();
    assert!(log.contains("tensor parallel") && log.contains("--jinja is ignored"), "{log}");

    // The key is checked against the address that is really used.
    let public = Launch::new("serve").args(["/no/such/model", "--host", "0.0.0.0"]);
    assert_exit(&public.finish(), 2, &["0.0.0.0:8000", "needs a key"]);
}
