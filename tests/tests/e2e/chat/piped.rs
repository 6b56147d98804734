use crynux_tests::{Launch, Served, Tiny, launcher};
use serde_json::json;

use super::rig::{chat, chat_model};
use crate::stand_ins::{Rig, assert_exit};

#[test]
fn chat_and_run_answer_as_the_server_does() {
    let model = Tiny::get().model("llama");
    let system = "Answer in as few words as you can. ".repeat(4);
    let questions = ["Name a river.", "/clear", "And a longer one?"];
    let sampling = json!({
        "temperature": 1.4, "top_p": 0.95, "min_p": 0.01, "typical_p": 0.98, "seed": 5,
        "repetition_penalty": 1.2, "presence_penalty": -1.5, "frequency_penalty": -0.5,
    });
    let launch = |command| {
        let options = sampling.as_object().unwrap().iter();
        let options = options.flat_map(|(name, value)| [format!("--{name}"), value.to_string()]);
        let launch = Launch::new(command).on_cpu(1).option("--model", &model).args(options);
        launch.option("--system", &system).option("--max-new-tokens", "16")
    };
    let chat = launch("chat").option("--log", "debug").stdin(questions.join("\r\n\n")).start();
    let run = launch("run").option("--prompt", questions[0]).start();

    let served = Served::start(Launch::new("serve").on_cpu(1).arg(&model));
    let (mut messages, mut request) =
        (vec![json!({"role": "system", "content": system})], sampling);
    request["max_tokens"] = 16.into();
    let answers = questions.map(|question| {
        messages.push(json!({"role": "user", "content": question}));
        request["messages"] = json!(messages);
        let message =
            served.post("/v1/chat/completions", &request).json()["choices"][0]["message"].take();
        messages.push(message.clone());
        format!("{}\n", message["content"].as_str().unwrap())
    });
    let (chat, run) = (chat.finish(), run.finish());
    assert_eq!(chat.stdout, answers.concat(), "{}", chat.stderr);
    assert_eq!(run.stdout.trim(), answers[0].trim(), "{}", run.stderr);

    let cached = chat.stderr.lines().filter_map(|line| line.split_once("the prefix cache had "));
    let cached: Vec<usize> =
        cached.map(|it| it.1.split(' ').next().unwrap().parse().unwrap()).collect();
    assert!(cached.iter().filter(|&&tokens| tokens > 0).count() == 2, "{cached:?}");
}

#[test]
fn stdout_has_a_line_for_each_answer_until_the_first_error() {
    let rig = chat_model(&[]);
    let chat = |stdin: &[u8]| chat(&rig, Launch::of(launcher())).stdin(stdin).finish();

    // Reasoning is shown nowhere, and a pipe gets control characters as they are.
    let long = chat(format!("w9\n{}", "w4 w5\n".repeat(20)).as_bytes());
    let lengths: Vec<_> = long.stdout.lines().map(|line| line.matches('w').count()).collect();
    assert_eq!(lengths, [&[0][..], &[6; 20]].concat(), "{long:?}");
    assert!(long.status.success() && long.stdout.contains('\x1b') && !long.stderr.contains('\x1b'));
    let cuts = long.stderr.matches("the context of 64 tokens is full").count();
    assert!((1..=6).contains(&cuts), "{}", long.stderr);

    let too_long = chat(format!("w4\n{}\nw4\n", "w4 ".repeat(70)).as_bytes());
    assert_exit(&too_long, 1, &["line 2", "71 tokens", "holds 64"]);
    assert_eq!(too_long.stdout.lines().count(), 1);
    assert_exit(&chat(b"\n\xff\n"), 1, &["line 2", "not UTF-8"]);
}

#[test]
fn a_system_prompt_that_is_too_long_is_named() {
    let rig = chat_model(&[]);
    let launch = chat(&rig, Launch::of(launcher())).option("--system", "w4 ".repeat(70));
    let finished = launch.stdin("w4\n").finish();
    assert_exit(&finished, 1, &["--system and this message make", "holds 64"]);
}

#[test]
fn what_cannot_work_is_refused() {
    let base_model = Rig::new(&[]);
    chat(&base_model, Launch::of(launcher())).fails_with(&["no chat template"]);
    let run = base_model.with_model(base_model.on_cpu(crynux_tests::Mode::DeviceMap));
    run.args(["--prompt", "w4", "--system", "w5"]).fails_with(&["no chat template"]);
    for (line, cause) in [
        ("run --task a.json --top-k 3", "--top-k"),
        ("run --task a.json --system a", "--system"),
        ("chat --temperature nan", "from 0 to 2"),
        ("chat a --model b", "--model"),
        ("chat -m a -tp 2 -pp 2", "split in only one way"),
    ] {
        assert_exit(&Launch::of(launcher()).args(line.split(' ')).finish(), 2, &[cause]);
    }
}
