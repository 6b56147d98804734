//! Tasks under `--unverified`.

use std::fs;

use crynux_tests::{Launch, SMOLLM2, chat_task, fetch, launcher, shared};
use serde_json::json;

use super::rig::{EXECUTION, Rig, SHORT_RESULT, files, named, short_task, stop, task, verdicts};

#[test]
#[ignore = "needs ../shared"]
fn every_text_case_gets_the_stock_answer() {
    let folder = shared("stock-cases");
    fetch(SMOLLM2);
    let rig = Rig::new();
    let (launch, mut worker) = rig.start(rig.alone("inference"));
    let mut cases = files(&folder);
    cases.retain(|case| folder.join(case).is_dir() && !case.starts_with("vlm-"));
    cases.sort();
    assert!(cases.len() > 20, "{cases:?}");
    let mut differences = Vec::new();
    for case in cases {
        let read = |name| fs::read_to_string(folder.join(&case).join(name));
        let ours = rig.run(&mut worker, &case, &read("task.json").unwrap());
        let agrees = match read("error.txt") {
            Ok(_) if case == "error-stop-strings" => ours.is_ok(),
            Ok(error) => ours.is_err() && verdicts(&ours) == [error.trim_end()],
            Err(_) => ours == Ok(read("0.json").unwrap()),
        };
        differences.extend((!agrees).then(|| format!("{case}: {ours:?}")));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    stop(launch);
}

#[test]
fn a_worker_that_logs_only_errors_still_works() {
    fetch(SMOLLM2);
    let rig = Rig::new();
    let log = json!({"dir": rig.path("logs"), "level": "ERROR", "filename": "worker.log"});
    let (launch, mut worker) = rig.start(rig.alone("inference").env("cw_log", log.to_string()));
    assert!(rig.run(&mut worker, "short", &short_task()).is_ok());
    stop(launch);
}

#[test]
fn what_would_differ_from_stock_is_an_execution_error() {
    fetch(SMOLLM2);
    let rig = Rig::new();
    let launch = rig.on_ranks(Launch::new("node").arg("--unverified"), "inference", 3);
    let (launch, mut worker) = rig.start(launch.env("GPT_EXECUTOR", "tensor_parallel"));
    let sampled = chat_task(SMOLLM2, "Hi", json!({"do_sample": true}));
    let tied = rig.run(&mut worker, "tied", &sampled.to_string());
    assert_eq!(verdicts(&tied), [EXECUTION]);
    assert!(tied.unwrap_err().contains("tied head"));

    worker.send_inference("fine-tune", 2, "{}", &rig.output("fine-tune"));
    assert_eq!(verdicts(&worker.outcome("fine-tune")), [EXECUTION]);
    let huge = chat_task(SMOLLM2, &"x".repeat(65 << 20), json!({})).to_string();
    assert_eq!(verdicts(&rig.run(&mut worker, "huge", &huge)), [EXECUTION]);
    stop(launch);
}

#[test]
fn a_malformed_frame_is_logged_and_the_worker_comes_back() {
    let rig = Rig::new();
    let (mut launch, mut worker) = rig.start(rig.alone("inference"));
    for frame in ["{", "[]", r#"{"task": {"task_name": "inference", "task_type": "secret"}}"#] {
        worker.send(frame);
        assert_eq!(worker.read(), None);
        worker = rig.node.accept(&mut launch);
    }
    worker.send(vec![0xff_u8]);
    assert_eq!(worker.read(), None);
    worker = rig.node.accept(&mut launch);

    worker.send_download("misdirected", 1, "owner/model");
    fs::write(rig.output("after").join("0.json.tmp"), "stray").unwrap();
    assert_eq!(rig.run(&mut worker, "after", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    let log = stop(launch);
    assert_eq!(log.matches("malformed task frame").count(), 3, "{log}");
    assert!(log.contains("binary") && log.contains("\"misdirected\" is for the download"), "{log}");
    assert!(!log.contains("secret"), "{log}");
}

#[test]
fn a_dropped_socket_cancels_its_tasks() {
    let rig = Rig::new();
    let (mut launch, mut worker) = rig.start(rig.alone("inference"));
    worker.send_inference("long", 1, &task(json!({"max_new_tokens": 1000})), &rig.output("long"));
    worker.send_inference("queued", 1, &short_task(), &rig.output("queued"));
    launch.wait_until(|launch| launch.stderr().contains("\"long\" runs natively"));
    worker.ping();
    drop(worker);

    let mut worker = rig.node.accept(&mut launch);
    assert_eq!(rig.run(&mut worker, "next", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    let log = stop(launch);
    for id in ["long", "queued"] {
        assert!(log.contains(&format!("{id:?} is cancelled")), "{log}");
        assert!(files(&rig.output(id)).is_empty());
    }
}

#[test]
fn the_node_never_hears_of_a_killed_rank() {
    let rig = Rig::new();
    let (mut launch, mut worker) = rig.start(rig.alone("inference"));
    let args = task(json!({"max_new_tokens": 24, "do_sample": true}));
    let undisturbed = rig.run(&mut worker, "calm", &args).unwrap();

    let [rank] = named(&launch, "crynux-rank")[..] else { panic!("expected one rank") };
    rank.freeze();
    worker.send_inference("hit", 1, &args, &rig.output("hit"));
    launch.wait_until(|launch| launch.stderr().contains("\"hit\" runs natively"));
    rank.signal(libc::SIGKILL);
    assert_eq!(rig.result(&mut worker, "hit"), Ok(undisturbed));
    stop(launch);
}

#[test]
fn a_folder_that_takes_no_result_is_an_execution_error() {
    let rig = Rig::new();
    let (launch, mut worker) = rig.start(rig.alone("inference"));
    fs::write(rig.path("file"), "").unwrap();
    fs::create_dir(rig.output("occupied").join("0.json")).unwrap();
    for folder in [rig.path("absent"), rig.path("file"), rig.output("occupied")] {
        worker.send_inference("homeless", 1, &short_task(), &folder);
        let outcome = worker.outcome("homeless");
        assert_eq!(verdicts(&outcome), [EXECUTION]);
        assert!(outcome.unwrap_err().contains(folder.to_str().unwrap()));
    }
    stop(launch);
}

#[test]
#[ignore = "needs user namespaces"]
fn a_full_or_read_only_disk_is_an_execution_error() {
    let own_mounts = ["--user", "--map-root-user", "--mount"];
    let rig = Rig::new();
    let (full, read_only, logs) = (rig.output("full"), rig.output("read-only"), rig.path("logs"));
    let script = r#"mkdir "$3" && mount -t tmpfs -o ro none "$2" || exit
        for disk in "$1" "$3"; do
            mount -t tmpfs -o size=4k none "$disk" && head -c 4096 /dev/zero > "$disk/filler" || exit
        done
        shift 3; exec "$@""#;
    let launch = Launch::of("unshare").args(own_mounts).args(["sh", "-c", script, "sh"]);
    let launch =
        launch.args([&full, &read_only, &logs, &launcher()]).args(["node", "--unverified"]);
    let (launch, mut worker) = rig.start(rig.configure(launch, "inference"));

    for (folder, cause) in [(&full, "No space left"), (&read_only, "Read-only")] {
        worker.send_inference("stuck", 1, &short_task(), folder);
        let outcome = worker.outcome("stuck");
        assert_eq!(verdicts(&outcome), [EXECUTION]);
        assert!(outcome.unwrap_err().contains(cause));
    }
    let as_it_sees = format!("/proc/{}/root{}", launch.process().0, full.display());
    assert_eq!(files(as_it_sees.as_ref()), ["filler"]);
    assert_eq!(rig.run(&mut worker, "roomy", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    assert!(stop(launch).contains("No space left"));
}

#[test]
fn a_task_runs_on_the_files_as_they_are_when_it_comes() {
    let model = crynux_tests::Tiny::get().copy_of("llama");
    let task = chat_task(model.path().to_str().unwrap(), "Hi", json!({"max_new_tokens": 40}));
    let rig = Rig::new();
    let (launch, mut worker) = rig.start(rig.alone("inference"));
    let before = rig.run(&mut worker, "before", &task.to_string());

    crate::faults::changed_files::retrain(model.path(), true);
    let fresh = Launch::run_on_cpu(1).option("--task", "-").stdin(task.to_string()).succeeds();
    let after = rig.run(&mut worker, "after", &task.to_string());
    assert_eq!(after.as_deref(), Ok(fresh.trim_end()));
    assert!(before.is_ok() && before != after);
    stop(launch);
}
