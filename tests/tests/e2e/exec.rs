//! `exec` runs any program as torchrun would.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crynux_tests::{Finished, Launch, launcher};

fn shell(launch: Launch, script: &str) -> Launch {
    launch.args(["--", "sh", "-c", script])
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// A script that gets the launcher as `$0`.
fn pipeline(script: &str) -> Finished {
    Launch::of("bash").args(["-o", "pipefail", "-c", script]).arg(launcher()).finish()
}

#[test]
fn each_rank_learns_its_place() {
    let script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR \
                  $TORCHELASTIC_RESTART_COUNT $TORCHELASTIC_USE_AGENT_STORE \
                  \"<${CUDA_VISIBLE_DEVICES-unset}>\"; echo aside >&2";
    let launch =
        Launch::exec_on_cpu(2).env("RANK", "9").env("TORCHELASTIC_USE_AGENT_STORE", "True");
    let Finished { status, stdout, stderr } = shell(launch, script).finish();
    assert!(status.success(), "{stderr}");
    assert_eq!(
        sorted_lines(&stdout),
        ["[rank 0] 0 0 2 2 127.0.0.1 0 False <>", "[rank 1] 1 1 2 2 127.0.0.1 0 False <>"]
    );
    assert!(stderr.contains("[rank 0] aside\n") && stderr.contains("[rank 1] aside\n"), "{stderr}");
}

#[test]
fn the_option_sets_the_threads_before_the_users_variable_does() {
    let threads = |launch: Launch| {
        shell(launch.env("OMP_NUM_THREADS", "77"), "echo $OMP_NUM_THREADS").succeeds()
    };
    let launch = || Launch::new("exec").option("--device", "cpu");
    assert_eq!(threads(launch()), "[rank 0] 77\n");
    assert_eq!(threads(launch().option("--threads", "5")), "[rank 0] 5\n");
}

#[test]
fn lines_stay_whole_and_a_slow_reader_misses_none() {
    let run = pipeline(r#""$0" exec --device cpu --ranks 3 -- seq 9000 | { sleep 2; cat; }"#);
    assert!(run.status.success(), "{}", run.stderr);
    assert_eq!(run.stdout.lines().count(), 3 * 9000);
    for rank in 0..3 {
        let prefix = format!("[rank {rank}] ");
        let lines = run.stdout.lines().filter_map(|line| line.strip_prefix(&prefix));
        assert!(lines.map(|line| line.parse::<u32>().unwrap()).eq(1..=9000), "rank {rank}");
    }
}

#[test]
fn bytes_pass_through() {
    let run = pipeline(
        r#""$0" exec --device cpu -- printf 'a\377\0\r\nb' | cmp - <(printf '[rank 0] a\377\0\r\n[rank 0] b\n')"#,
    );
    assert!(run.status.success(), "{run:?}");
}

#[test]
fn a_reader_that_leaves_ends_the_group() {
    let run = pipeline(r#""$0" exec --device cpu --ranks 2 --log warn -- yes | head -n 1"#);
    assert_eq!((run.status.code(), run.stderr.as_str()), (Some(141), ""));
}

#[test]
fn a_progress_bar_shows_before_its_line_ends() {
    let mut run = shell(Launch::exec_on_cpu(1), r"printf '1%%\r2%%'; exec sleep 900").start();
    run.wait_until(|run| run.stdout() == "[rank 0] 1%\r[rank 0] 2%");
}

#[test]
fn one_failure_restarts_all_on_a_fresh_port() {
    let folder = tempfile::tempdir().unwrap();
    // In the first attempt rank 0 and its child ignore SIGTERM, so only SIGKILL gets them out.
    let script = r#"
        echo $TORCHELASTIC_RESTART_COUNT $MASTER_PORT
        case $TORCHELASTIC_RESTART_COUNT$RANK in
            00) trap '' TERM; touch "$READY"; sleep 900 ;;
            01) until [ -e "$READY" ]; do sleep 0.05; done; exit 3 ;;
        esac"#;
    let launch = Launch::exec_on_cpu(2).option("--max-restarts", "1");
    let run = shell(launch.env("READY", folder.path().join("ready")), script).finish();
    assert!(run.status.success() && run.stderr.contains("restart 1 of 1"), "{run:?}");

    let words = run.stdout.lines().filter_map(|line| line.split_once("] ")?.1.split_once(' '));
    let (attempts, ports): (Vec<_>, Vec<_>) = words.unzip();
    assert_eq!(attempts, ["0", "0", "1", "1"]);
    assert!(ports[0] == ports[1] && ports[2] == ports[3], "{ports:?}");
    assert_eq!(BTreeSet::from_iter(ports).len(), 2);
}

#[test]
fn the_first_failure_is_the_cause_and_gives_the_exit_code() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"
        ready=$FOLDER/$TORCHELASTIC_RESTART_COUNT
        if [ $RANK = 0 ]; then trap 'echo tidy; exit 9' TERM; touch "$ready"; while :; do sleep 0.05; done; fi
        until [ -e "$ready" ]; do sleep 0.05; done
        echo "bad batch $TORCHELASTIC_RESTART_COUNT" >&2; exit 7"#;
    let launch = Launch::exec_on_cpu(2).option("--max-restarts", "2").env("FOLDER", folder.path());
    let Finished { status, stdout, stderr } = shell(launch, script).finish();
    assert_eq!((status.code(), stdout), (Some(7), "[rank 0] tidy\n".repeat(3)), "{stderr}");
    assert_eq!(
        stderr.lines().last().unwrap(),
        "error: rank 1 exited with code 7 (its last output: bad batch 0); later, rank 1 exited with \
         code 7 (its last output: bad batch 2); no restart is left (--max-restarts is 2)"
    );
}

#[test]
fn nothing_is_restarted_unasked() {
    for (signal, code) in [("KILL", 137), ("USR1", 138)] {
        let run = shell(Launch::exec_on_cpu(1), &format!("echo once; kill -{signal} $$")).finish();
        assert_eq!((run.status.code(), run.stdout.as_str()), (Some(code), "[rank 0] once\n"));
        let verdict = format!("error: rank 0 was killed by SIG{signal}\n");
        assert!(run.stderr.ends_with(&verdict), "{}", run.stderr);
    }
}

#[test]
fn a_program_that_cannot_start_is_not_retried() {
    let folder = tempfile::tempdir().unwrap();
    let [plain, windows] = ["train.py", "train.sh"].map(|name| folder.path().join(name));
    fs::write(&plain, "print()\n").unwrap();
    fs::write(&windows, "#!/bin/sh\r\n").unwrap();
    fs::set_permissions(&windows, Permissions::from_mode(0o755)).unwrap();
    for (program, code, cause) in [
        ("no-such-program".into(), 127, "\"no-such-program\": it is not on PATH"),
        ("python train.py".into(), 127, "give its arguments as separate words"),
        (folder.path().into(), 126, "it is a folder"),
        (plain, 126, "train.py\": it is not executable"),
        (windows, 127, "train.sh\": its interpreter is missing"),
    ] {
        let launch = Launch::exec_on_cpu(2).option("--max-restarts", "5").option("--log", "warn");
        let Finished { status, stderr, .. } = launch.arg("--").arg(program).finish();
        assert_eq!((status.code(), stderr.lines().count()), (Some(code), 1), "{stderr}");
        assert!(stderr.contains(cause), "{stderr}");
    }
}
