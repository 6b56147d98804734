//! An agent's conversation under each real template.

use std::fs;
use std::path::{Path, PathBuf};

use super::*;
use crate::text::reply::format::*;

/// Each with its format, whether it shows the tools itself, and whether it thinks.
const TEMPLATES: [(&str, &CallFormat, bool, bool); 12] = [
    ("DeepSeek-R1-Distill-Qwen-32B", &DEEPSEEK_R1, false, true),
    ("DeepSeek-V3.1", &DEEPSEEK_V3_1, false, true),
    ("Gemma-3", &HERMES, false, false),
    ("Hermes-3-Llama-3.1-8B-tool_use", &HERMES, true, false),
    ("Llama-3.1-8B-Instruct", &LLAMA, true, false),
    ("Llama-3.2-3B-Instruct", &LLAMA, true, false),
    ("Mistral-Nemo-Instruct-2407", &MISTRAL_LIST, true, false),
    ("Phi-3.5-mini-instruct", &HERMES, false, false),
    ("Qwen2.5-7B-Instruct", &HERMES, true, false),
    ("Qwen2.5-VL", &HERMES, false, false),
    ("Qwen3", &HERMES, true, true),
    ("Qwen3.5", &QWEN_XML, true, true),
];

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/chat-templates")
}

fn model(name: &str) -> Model {
    let source = fs::read_to_string(folder().join(format!("{name}.jinja"))).unwrap();
    if !name.ends_with("tool_use") {
        return Model::new(source, &[]);
    }
    let named = |name, template: &str| json!({"name": name, "template": template});
    Model::new(json!([named("default", PLAIN), named("tool_use", &source)]), &[])
}

fn tools() -> [Tool; 1] {
    let path = json!({"type": "string", "description": "Which"});
    [tool("read", json!({"type": "object", "properties": {"path": path}}))]
}

/// Every text in it starts with `@`, and `ids` starts the ids.
fn history(ids: &str) -> Vec<Message> {
    let id = |number: usize| format!("{ids}_0_{number}");
    let read = |number, path: &str| call(&id(number), "read", json!({"path": path}));
    let thinking = |message| Message { reasoning: Some("Hm.".into()), ..message };
    vec![
        system("@rules"),
        assistant("@greeting"),
        user("@context"),
        user("@task"),
        thinking(calling([read(0, "@one"), read(1, "@two")])),
        result(&id(0), "@first"),
        result(&id(1), "@second"),
        thinking(calling([call(&id(2), "read", r#"{"path": "@broken"#.into())])),
        result(&id(2), "@error"),
        system("@reminder"),
        thinking(calling([read(3, "@three")])),
        result(&id(3), "@third"),
        user("@interruption"),
        assistant("@remark"),
        assistant("@answer"),
        system("@note"),
        user("@thanks"),
    ]
}

#[test]
#[ignore = "needs ../shared"]
fn each_template_s_format_is_detected() {
    let names = fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(
        names.filter(|it| it.extension() == Some("jinja".as_ref())).count(),
        TEMPLATES.len()
    );
    for (name, calls, lists_tools, thinks) in TEMPLATES {
        let format = model(name).format;
        let found = (format.calls, format.with_tools.lists_tools, format.think.is_some());
        assert_eq!(found, (calls, lists_tools, thinks), "{name}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn every_turn_of_an_agent_shows_all_that_was_said() {
    let words = [
        &["@rules"][..],
        &["@greeting"],
        &["@context"],
        &["@task"],
        &["@one", "@two"],
        &["@first"],
        &["@second"],
        &["@broken"],
        &["@error"],
        &["@reminder"],
        &["@three"],
        &["@third"],
        &["@interruption"],
        &["@remark"],
        &["@answer"],
        &["@note"],
        &["@thanks"],
    ];
    for (name, ..) in TEMPLATES {
        let (model, history) = (model(name), history("call_a"));
        for (tools, end) in (1..=history.len()).flat_map(|end| {
            [(&tools()[..0], end), (&tools()[..], end)].map(|(it, end)| (it.to_vec(), end))
        }) {
            let prompt = model.prompt(&history[..end], &tools);
            for word in words[..end].concat() {
                assert_eq!(prompt.matches(word).count(), 1, "{name}, {word}: {prompt}");
            }
            assert_eq!(prompt.contains("Does it."), !tools.is_empty(), "{name}: {prompt}");
        }
        assert_eq!(
            model.prompt(&history, &tools()),
            model.prompt(&self::history("call_b"), &tools())
        );
    }
}

#[test]
#[ignore = "needs ../shared"]
fn each_prompt_of_a_tool_loop_starts_with_the_one_before() {
    for (name, ..) in TEMPLATES {
        let (model, history) = (model(name), history("call_a"));
        let prompts = [4, 7, 10, 12].map(|end| model.prompt(&history[..end], &tools()));
        // This template moves every system message to the front.
        let turns = if name == "DeepSeek-V3.1" { 2 } else { prompts.len() };
        for pair in prompts[..turns].windows(2) {
            // What follows the last message is the template's own choice.
            let said = &pair[0][..pair[0].rfind('@').unwrap()];
            assert!(pair[1].starts_with(said), "{name}: {pair:#?}");
        }
    }
}

#[test]
#[ignore = "needs ../shared"]
fn no_effort_leaves_no_room_for_thinking() {
    for (name, _, _, thinks) in TEMPLATES {
        for effort in [ReasoningEffort::None, ReasoningEffort::High] {
            let (messages, reasoning_effort) = (vec![user("q")], Some(effort));
            let conversation = Conversation { messages, reasoning_effort, ..Default::default() };
            let Rendered { text, may_think, .. } = model(name).render(&conversation);
            assert_eq!(may_think, thinks && effort == ReasoningEffort::High, "{name}: {text}");
        }
    }
}

#[test]
#[ignore = "needs ../shared"]
fn what_a_template_takes_as_it_is_gets_no_repair() {
    let read = |id| call(id, "read", json!({"path": "@path"}));
    let conversations = [
        vec![system("@s"), user("@a"), assistant("@b"), user("@c")],
        vec![assistant("@a"), user("@b"), user("@c"), assistant("@d"), assistant("@e"), user("@f")],
        vec![system("@s"), user("@a"), assistant("@b"), system("@t"), user("@c")],
        vec![user("@a"), assistant("@b"), system("@t"), user("@c")],
        vec![user("@a"), calling([read("abcdefghi")]), result("abcdefghi", "@r")],
        vec![user("@a"), calling([read("1"), read("2")]), result("1", "@r"), result("2", "@t")],
    ];
    let mut compared = 0;
    for (name, _, lists_tools, _) in TEMPLATES {
        let model = model(name);
        for (messages, tools) in
            conversations.iter().flat_map(|it| [(it, vec![]), (it, tools().into())])
        {
            let has_calls = messages.iter().any(|message| !message.calls.is_empty());
            let plain = probe::render(template_of(&model.tokenizer), messages, &tools);
            // Llama's template shows a greeting as the user's when it has tools.
            let is_misread = name.starts_with("Llama") && messages[0].role == Role::Assistant;
            let is_whole = |prompt: &String| {
                (tools.is_empty() || (lists_tools && !is_misread))
                    && prompt.contains("@path") == has_calls
            };
            if let Some(plain) = plain.filter(is_whole) {
                assert_eq!(model.prompt(messages, &tools), plain, "{name}");
                compared += 1;
            }
        }
    }
    assert!(compared > 70, "{compared}");
}

#[test]
#[ignore = "needs ../shared"]
fn results_are_shown_in_the_order_of_their_calls() {
    for (name, ..) in TEMPLATES {
        let (model, mut history) = (model(name), history("call_a"));
        let in_order = model.prompt(&history, &tools());
        history.swap(5, 6);
        assert_eq!(model.prompt(&history, &tools()), in_order, "{name}");
    }
}
