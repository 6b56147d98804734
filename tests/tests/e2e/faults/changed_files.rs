//! A model's files change under real ranks. No answer may come from two versions of them.

use std::fs::{self, File};
use std::path::Path;

use crynux_tests::{Launch, Served, Tiny, chat_task};
use serde_json::{Value, json};

use crate::stand_ins::wait_until;

const CHAT: &str = "/v1/chat/completions";

/// Other weights under the same header, size and date.
pub fn retrain(model: &Path, is_in_place: bool) {
    let path = model.join("model.safetensors");
    let (mut bytes, date) = (fs::read(&path).unwrap(), path.metadata().unwrap().modified());
    let header = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    // A bit of the fraction in every dtype, and another one each way.
    let bit = if is_in_place { 0x20 } else { 0x10 };
    bytes[header + 2..].iter_mut().step_by(4).for_each(|byte| *byte ^= bit);
    let written = if is_in_place { path.clone() } else { model.join("draft") };
    fs::write(&written, bytes).unwrap();
    File::open(&written).unwrap().set_modified(date.unwrap()).unwrap();
    fs::rename(written, path).unwrap();
}

fn serve(models: &[&Path], ranks: usize) -> Served {
    let launch = Launch::new("serve").on_cpu(ranks);
    let mut served =
        Served::start(models.iter().fold(launch, |it, model| it.option("--model", model)));
    served.wait_until_ready();
    served
}

fn chat(model: &Path) -> Value {
    let messages = json!([{"role": "user", "content": "Hello"}]);
    json!({"model": model, "messages": messages, "seed": 7, "max_tokens": 8, "logprobs": true})
}

/// The fingerprint and the choices.
#[track_caller]
fn ask(served: &Served, model: &Path) -> (Value, Value) {
    let mut answer = served.post(CHAT, &chat(model)).json();
    assert!(answer["error"].is_null(), "{answer}");
    (answer["system_fingerprint"].take(), answer["choices"].take())
}

#[test]
fn a_new_rank_never_joins_ranks_that_hold_other_weights() {
    let folder = Tiny::get().copy_of("llama");
    let model = folder.path();
    let mut served = serve(&[model], 2);
    for is_in_place in [false, true] {
        let before = ask(&served, model);
        retrain(model, is_in_place);
        assert_eq!(ask(&served, model), before, "the loaded model serves on");

        let ranks = served.ranks();
        ranks[1].freeze();
        let mut streamed = chat(model);
        streamed["stream"] = true.into();
        let in_hand = served.post(CHAT, &streamed);
        ranks[1].signal(libc::SIGKILL);
        assert_eq!(in_hand.events()[0]["error"]["code"], "model_changed");

        let after = ask(&served, model);
        assert!(after.0 != before.0 && after.1 != before.1, "{after:?}");
        assert_eq!(after, ask(&serve(&[model], 1), model));
        served.wait_until_ready();
    }
}

#[test]
fn a_model_that_changed_while_it_was_swapped_out_has_a_new_fingerprint() {
    let (folder, other) = (Tiny::get().copy_of("llama"), Tiny::get().model("qwen3"));
    let model = folder.path();
    let served = serve(&[model, &other], 1);
    let before = ask(&served, model);
    ask(&served, &other);
    retrain(model, false);
    let after = ask(&served, model);
    assert!(after.0 != before.0 && after.1 != before.1, "{after:?}");
    assert_eq!(after, ask(&serve(&[model], 1), model));
}

#[test]
fn a_batch_fails_its_remaining_tasks_rather_than_mix_weights() {
    let (model, folder) = (Tiny::get().copy_of("llama"), tempfile::tempdir().unwrap());
    let task = folder.path().join("task.json");
    let json = chat_task(model.path().to_str().unwrap(), "Hello", json!({"max_new_tokens": 60}));
    fs::write(&task, json.to_string()).unwrap();
    let batch = (0..60).fold(Launch::run_on_cpu(2), |launch, _| launch.option("--task", &task));

    let mut run = batch.start();
    run.wait_until(|run| !run.stdout().is_empty());
    run.process().freeze();
    retrain(model.path(), false);
    run.descendants()[1].signal(libc::SIGKILL);
    run.process().signal(libc::SIGCONT);
    let run = run.finish();
    assert_eq!(run.status.code(), Some(1), "{}", run.stderr);
    assert!(run.stderr.contains("has changed since the model was opened"), "{}", run.stderr);
    assert!(run.stdout.lines().all(|line| Some(line) == run.stdout.lines().next()));
}

#[test]
fn a_server_is_ready_only_while_some_model_can_be_loaded() {
    let folders = ["llama", "qwen3"].map(|name| Tiny::get().copy_of(name));
    let [first, second] = [0, 1].map(|index| folders[index].path());
    let mut served = serve(&[first, second], 1);
    let expected = ask(&served, first).1;
    let hide = |model: &Path| fs::rename(model.join("model.safetensors"), model.join("x")).unwrap();
    let state = |served: &Served| served.get("/ready").json()["state"].take();
    let lose_the_loaded_model = |served: &mut Served, model, times| {
        hide(model);
        served.ranks()[0].signal(libc::SIGKILL);
        served.launch.wait_until(|it| it.stderr().matches("cannot be loaded").count() == times);
    };

    lose_the_loaded_model(&mut served, first, 1);
    wait_until(|| state(&served) == "serving");
    assert_eq!(served.post(CHAT, &chat(first)).status, 503);
    ask(&served, second);

    lose_the_loaded_model(&mut served, second, 2);
    wait_until(|| state(&served) == "failing");
    assert_eq!(served.post(CHAT, &chat(second)).json()["error"]["code"], "model_unavailable");
    assert_eq!((served.get("/ready").status, served.get("/health").status), (503, 200));

    // With no request to prompt it, as behind a load balancer.
    fs::rename(first.join("x"), first.join("model.safetensors")).unwrap();
    served.wait_until_ready();
    assert_eq!(ask(&served, first).1, expected);
}

#[test]
fn a_server_that_holds_only_a_tasks_copy_of_a_deleted_model_is_not_ready() {
    let folder = Tiny::get().copy_of("llama");
    let (model, weights) = (folder.path(), folder.path().join("model.safetensors"));
    let mut served = serve(&[model], 1);
    let task = chat_task(model.to_str().unwrap(), "Hi", json!({"max_new_tokens": 2}));
    assert_eq!(served.post("/v1/tasks", &task).status, 200);

    fs::rename(&weights, model.join("x")).unwrap();
    wait_until(|| served.get("/ready").status == 503);
    fs::rename(model.join("x"), weights).unwrap();
    served.wait_until_ready();
    ask(&served, model);
}
