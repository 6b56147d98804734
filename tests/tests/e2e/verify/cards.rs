//! Which cards `reference` tensor parallel takes, and what is tied to them.

use std::fs;

use crynux_protocol::failure::FailureKind;
use crynux_tests::injection::{CARDS_FILE, Fault, Injection, Moment};
use crynux_tests::stand_in_node::Node;
use crynux_tests::{Launch, Mode, Running, Served, chat_task, launcher};
use serde_json::{Value, json};

use crate::machines::rendezvous::Rendezvous;
use crate::stand_ins::{Rig, assert_exit, assert_recovered, cards, wait_until};

const SOUND: (&str, u32) = ("ok", 24_000);
/// The model divides by three and not by four, and the last card has the most room.
const FOUR: [(&str, u32); 4] = [("ok", 20_000), ("ok", 21_000), ("ok", 22_000), SOUND];

fn rig_with(states: &[(&str, u32)], injections: &[Injection]) -> Rig {
    let rig = Rig::new(injections);
    // It builds the stub.
    rig.on_cards(Mode::TensorParallel);
    rig.write(CARDS_FILE, cards(states) + "driver 580.95.05 13000\n");
    rig
}

fn reducing(rig: &Rig, command: &str) -> Launch {
    let launch = Launch::new(command).env("LD_LIBRARY_PATH", rig.path(""));
    let launch = launch.env("NVML_STUB_SCRIPT", rig.path(CARDS_FILE));
    let launch =
        launch.env("GPT_EXECUTOR", "tensor_parallel").env("GPT_TP_FALLBACK", "reduce_gpus");
    rig.with_stand_ins(launch, Mode::TensorParallel).option("--tp-fallback", "reduce-gpus")
}

fn devices(rig: &Rig) -> Value {
    rig.report()["ranks"].as_array().unwrap().iter().map(|rank| rank["device"].clone()).collect()
}

/// In mid-task rank 1 meets a CUDA error, and NVML starts to say that its card is lost.
fn loss_of_second_card(among: usize) -> [Injection; 2] {
    let mut states = vec![SOUND; among];
    states[1] = ("lost", 0);
    let faults =
        [Fault::SetCards(cards(&states)), Fault::fail(FailureKind::Fault, "launch failure")];
    faults.map(|fault| Injection::once(1, Moment::Token(5), fault))
}

#[test]
fn reducing_takes_the_first_visible_cards_and_the_fingerprint_follows_them() {
    let rig = rig_with(&FOUR, &[]);
    let [first, second] = [("0,1,2,3", ["a", "b", "c"]), ("2,1,0,3", ["c", "b", "a"])].map(|it| {
        let launch = reducing(&rig, "run").env("CUDA_VISIBLE_DEVICES", it.0);
        assert_recovered(&rig.stream(launch), &[]);
        assert_eq!(devices(&rig), json!(it.1.map(|id| format!("GPU-{id}"))));
        rig.report()["fingerprint"].take()
    });
    assert_ne!(first, second);
}

#[test]
fn no_spare_joins_a_ring_of_three() {
    let rig = rig_with(&[SOUND; 4], &loss_of_second_card(4));
    let finished = rig.stream(reducing(&rig, "run"));
    assert_exit(
        &finished,
        4,
        &["rank 1 (GPU-b) has lost its card", "would give different results"],
    );
}

#[test]
fn a_spare_may_replace_one_of_two_cards() {
    let rig = rig_with(&[SOUND; 3], &loss_of_second_card(3));
    let mut config = crate::stand_ins::config();
    config["num_attention_heads"] = 2.into();
    rig.write("config.json", config.to_string());
    assert_recovered(&rig.stream(reducing(&rig, "run")), &["going on with 2 ranks"]);
    assert_eq!(devices(&rig), json!(["GPU-a", "GPU-c"]));
}

#[test]
fn a_machine_in_a_ring_of_three_must_come_back_with_its_own_card() {
    for numerics in ["reference", "invariant"] {
        let (rig, rendezvous) = (rig_with(&[SOUND; 4], &[]), Rendezvous::new());
        let serve = |number, gpus| {
            let launch = reducing(&rig, "serve").args(["--numerics", numerics, "--gpus", gpus]);
            rendezvous.machine(number, rig.with_model(launch))
        };
        let second = serve(1, "2").start();
        let mut served = Served::start(serve(0, "0,1"));
        served.wait_until_ready();
        drop(second);
        wait_until(|| served.get("/ready").status == 503);
        let _back = if numerics == "reference" {
            assert_exit(&serve(1, "3").finish(), 1, &["is back with GPU-d, and had GPU-c"]);
            serve(1, "2").start()
        } else {
            serve(1, "3").start()
        };
        served.wait_until_ready();
    }
}

#[test]
fn a_pass_names_its_cards_and_one_that_does_not_covers_nothing() {
    let (rig, node) = (rig_with(&FOUR, &[]), Node::listen());
    let task = chat_task(rig.path("").to_str().unwrap(), "w4", json!({"max_new_tokens": 2}));
    rig.write("task.json", task.to_string());
    let rank = rig.path("rank").display().to_string();
    let stock =
        format!("exec '{}' node --unverified --rank-program '{rank}'", launcher().display());
    let with_stock = |command| {
        let launch = reducing(&rig, command).option("--delegate", &stock);
        launch.option("--records", rig.path("records"))
    };
    with_stock("verify").option("--model", rig.path("")).arg(rig.path("task.json")).succeeds();
    let records = fs::read_to_string(rig.path("records")).unwrap();
    assert!(
        records.contains("\"reference tensor parallel on 3 (GPU-a, GPU-b, GPU-c)\""),
        "{records}"
    );

    let mut launch = (with_stock("node").env("cw_worker_role", "inference"))
        .env("cw_node_url", node.url())
        .env("cw_pid_file", rig.path("pid"))
        .start();
    let mut worker = node.accept(&mut launch);
    let mut route = |launch: &Running, id: &str| {
        fs::create_dir(rig.path(id)).unwrap();
        worker.send_inference(id, 1, &task.to_string(), &rig.path(id));
        assert_eq!(worker.outcome(id), Ok(()));
        let log = launch.stderr();
        log.split_once(&format!("task \"{id}\" ")).unwrap().1.lines().next().unwrap().to_owned()
    };
    assert_eq!(route(&launch, "named"), "runs natively: a verification covers it");
    rig.write("records", records.replace(" on 3 (GPU-a, GPU-b, GPU-c)", " on 3"));
    let why = route(&launch, "unnamed");
    assert!(why.contains("other conditions: mode reference tensor parallel on 3, now"), "{why}");
}
