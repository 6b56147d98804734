//! Inference beside a delegate.

use std::fs;

use crynux_tests::{DISTILGPT2, Launch};
use serde_json::json;

use super::rig::{
    EXECUTION, INVALID, NOT_DOWNLOADED, Rig, SHORT_RESULT, cache, files, named, short_task, stop,
    task, verdicts, wait_for_log,
};

/// Records a pass for plain greedy tasks, and empties the delegate's journal.
pub fn verify(rig: &Rig) {
    fs::write(rig.path("task.json"), short_task()).unwrap();
    (Launch::new("verify").on_cpu(1).option("--delegate", rig.delegate()))
        .option("--model", DISTILGPT2)
        .option("--cache-dir", cache())
        .option("--records", rig.path("records.json"))
        .arg(rig.path("task.json"))
        .succeeds();
    fs::remove_file(rig.path("journal")).unwrap();
}

#[test]
fn without_a_record_every_answer_is_the_delegates() {
    let rig = Rig::new();
    let (launch, mut worker) = rig.start(rig.delegating("inference"));
    assert_eq!(worker.hello["version"], "3.5.7");
    assert_eq!(rig.read("worker.pid"), launch.process().0.to_string());

    worker.send_inference("image", 0, "{}", &rig.output("image"));
    assert_eq!(worker.outcome("image"), Ok(()));
    assert_eq!(files(&rig.output("image")), ["0.png"]);
    assert_eq!(rig.run(&mut worker, "text", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    let invalid = rig.run(&mut worker, "invalid", "{}");
    assert_eq!(verdicts(&invalid), [INVALID]);
    assert!(invalid.unwrap_err().starts_with("stock: "));
    assert!(named(&launch, "crynux-rank").is_empty());

    let log = stop(launch);
    assert!(log.contains("\"text\" goes to the delegate: this model has not passed"), "{log}");
    assert_eq!(rig.read("journal"), "started\ntask image\ntask text\ntask invalid\n");
    assert_eq!(rig.relay.requests(), ["POST /v1/worker/3.5.7", "DELETE /v1/worker/3.5.7"]);
}

#[test]
fn only_what_is_verified_runs_here_and_the_delegate_has_the_devices_to_itself() {
    let rig = Rig::new();
    verify(&rig);
    let (mut launch, mut worker) = rig.start(rig.delegating("inference"));
    for (id, generation_config) in [
        ("sampled", json!({"max_new_tokens": 2, "do_sample": true})),
        ("stopped", json!({"max_new_tokens": 2, "stop_strings": ["."]})),
    ] {
        assert_eq!(rig.run(&mut worker, "ours", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
        let [rank] = named(&launch, "crynux-rank")[..] else { panic!("expected one rank") };
        worker.send_inference(id, 1, &task(generation_config), &rig.output(id));
        launch.wait_until(|_| rig.delegated().contains(&id.into()));
        assert!(!launch.descendants().contains(&rank));
        rig.result(&mut worker, id).unwrap();
        // Our model fits beside the delegate's, and is loaded again before a task asks for it.
        launch.wait_until(|launch| named(launch, "crynux-rank").len() == 1);
    }
    assert_eq!(rig.read("journal"), "started\ntask sampled\ntask stopped\n");

    fs::write(rig.path("next"), "3.5.8").unwrap();
    fs::rename(rig.path("next"), rig.path("version")).unwrap();
    assert_eq!(worker.read(), None);
    let mut worker = rig.node.accept(&mut launch);
    assert_eq!(worker.hello["version"], "3.5.8");
    assert_eq!(rig.run(&mut worker, "updated", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    assert!(rig.read("journal").ends_with("task updated\n"));
    let log = stop(launch);
    assert!(log.contains("\"ours\" runs natively: a verification covers it"), "{log}");
    assert!(log.contains("stock version 3.5.7, now 3.5.8"), "{log}");
}

#[test]
fn a_task_that_stock_rejects_or_a_cancel_leaves_our_model_loaded() {
    let rig = Rig::new();
    verify(&rig);
    let (mut launch, mut worker) = rig.start(rig.delegating("inference"));
    rig.run(&mut worker, "first", &short_task()).unwrap();
    let [rank] = named(&launch, "crynux-rank")[..] else { panic!("expected one rank") };
    assert_eq!(verdicts(&rig.run(&mut worker, "invalid", "{}")), [INVALID]);
    let absent = short_task().replace(DISTILGPT2, "owner/absent");
    assert_eq!(verdicts(&rig.run(&mut worker, "absent", &absent)), [NOT_DOWNLOADED]);

    rank.freeze();
    worker.send_inference("cancelled", 1, &short_task(), &rig.output("cancelled"));
    wait_for_log(&mut launch, "\"cancelled\" runs natively", 1);
    drop(worker);
    let mut worker = rig.node.accept(&mut launch);
    rank.signal(libc::SIGCONT);
    assert_eq!(rig.run(&mut worker, "next", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    assert_eq!(named(&launch, "crynux-rank"), [rank]);
    assert_eq!(rig.delegated(), ["invalid", "absent"]);
    assert!(files(&rig.output("cancelled")).is_empty());
    stop(launch);
}

#[test]
fn a_halted_engine_hands_over_to_the_delegate() {
    let rig = Rig::new();
    verify(&rig);
    let (mut launch, mut worker) =
        rig.start(rig.delegating("inference").option("--max-restarts", "0"));
    rig.run(&mut worker, "calm", &short_task()).unwrap();
    let [rank] = named(&launch, "crynux-rank")[..] else { panic!("expected one rank") };
    rank.freeze();
    worker.send_inference("hit", 1, &short_task(), &rig.output("hit"));
    launch.wait_until(|launch| launch.stderr().contains("\"hit\" runs natively"));
    rank.signal(libc::SIGKILL);

    assert_eq!(rig.result(&mut worker, "hit").as_ref(), Ok(&*SHORT_RESULT));
    assert_eq!(rig.run(&mut worker, "later", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    assert_eq!(rig.read("journal"), "started\ntask hit\ntask later\n");
    assert!(stop(launch).contains("\"later\" goes to the delegate: the engine has halted"));
}

#[test]
fn a_dying_delegate_is_replaced_and_its_task_is_answered() {
    let rig = Rig::new();
    let (mut launch, mut worker) = rig.start(rig.delegating("inference"));
    assert_eq!(rig.run(&mut worker, "die-once", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    for injection in ["die", "garble"] {
        assert_eq!(verdicts(&rig.run(&mut worker, injection, &short_task())), [EXECUTION]);
        assert_eq!(rig.read("journal").matches(&format!("task {injection}\n")).count(), 2);
    }

    let starts = || rig.read("journal").matches("started").count();
    let before = starts();
    named(&launch, "stand-in-delega")[0].signal(libc::SIGKILL);
    launch.wait_until(|_| starts() > before);
    assert_eq!(rig.run(&mut worker, "after", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    assert!(stop(launch).contains("exited with code 9"));
}

#[test]
fn a_dropped_socket_cancels_the_delegates_task() {
    let rig = Rig::new();
    let (mut launch, mut worker) = rig.start(rig.delegating("inference"));
    worker.send_inference("hang", 1, &short_task(), &rig.output("hang"));
    launch.wait_until(|_| rig.read("journal").contains("task hang"));
    drop(worker);

    let mut worker = rig.node.accept(&mut launch);
    assert!(named(&launch, "sleep").is_empty() && files(&rig.output("hang")).is_empty());
    assert_eq!(rig.run(&mut worker, "next", &short_task()).as_ref(), Ok(&*SHORT_RESULT));
    assert_eq!(rig.read("journal"), "started\ntask hang\ntask next\n");
    stop(launch);
}
