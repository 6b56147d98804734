//! Prompts under small templates, each with one way of its own.

use super::*;
use crate::text::reply::format::CALL_FORMATS;

/// Raises unless the user and the assistant take turns, and so for any system message.
const ALTERNATING: &str = "{% for it in messages %}\
    {% if it.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('No') }}{% endif %}\
    <{{ it.role }}>{{ it.content }}{% endfor %}<assistant>";
const THINKING: &str = "{% for it in messages %}{{ it.content }}{% endfor %}>";

fn continued(template: &str, last: Message) -> (String, ReplyStart) {
    let messages = vec![user("q"), last];
    let conversation =
        Conversation { messages, continues_last_message: true, ..Default::default() };
    let rendered = Model::new(template, &[]).render(&conversation);
    (rendered.text, rendered.start)
}

#[test]
fn roles_are_made_to_alternate_only_for_a_template_that_needs_it() {
    let messages = [
        system("s"),
        system("t"),
        assistant("a"),
        user("b"),
        user("c"),
        system("late"),
        assistant("d"),
    ];
    assert_eq!(
        Model::new(ALTERNATING, &[]).prompt(&messages, &[]),
        "<user>s\n\nt<assistant>a<user>b\n\nc\n\n<system>\nlate\n</system><assistant>d<assistant>"
    );
    assert_eq!(
        Model::new(PLAIN, &[]).prompt(&messages, &[]),
        "<system>s\n\nt</end><assistant>a</end><user>b</end><user>c</end><system>late</end>\
         <assistant>d</end><assistant>"
    );
    assert_eq!(Model::new(ALTERNATING, &[]).prompt(&[system("s")], &[]), "<user>s<assistant>");
}

#[test]
fn a_template_without_tools_gets_instructions_and_the_history_as_text() {
    let calls = [call("1", "f", json!({"a": [1, "é"]})), call("2", "f", "{oops".into())];
    let messages = [system("s"), user("q"), calling(calls), result("1", "x"), result("2", "y")];
    let tools = [tool("f", json!({"type": "object"}))];
    let listed = r#"[{"name": "f", "description": "Does it.", "parameters": {"type": "object"}}]"#;

    let prompt = Model::new(PLAIN, &[]).prompt(&messages, &tools);
    let (instructions, history) = prompt.split_once("</end>").unwrap();
    assert!(instructions.starts_with("<system>s\n\nYou can call"), "{instructions}");
    assert!(instructions.contains("<tool_call>\n{\"name\": \"NAME\", \"arguments\": {"));
    assert!(instructions.ends_with(&format!("<tools>{listed}</tools>")), "{instructions}");
    assert_eq!(
        history,
        "<user>q</end><assistant><tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": [1, \"é\"]}}\n\
         </tool_call>\n<tool_call>\n{\"name\": \"f\", \"arguments\": {oops}\n</tool_call></end>\
         <user><tool_response>\nx\n</tool_response>\n<tool_response>\ny\n</tool_response></end><assistant>"
    );

    let phi = Model::new(PLAIN, &["<|tool_call|>", "<|/tool_call|>"]).prompt(&messages, &tools);
    assert!(phi.contains(&format!("<|tool|>{listed}<|/tool|></end>")), "{phi}");
    assert!(phi.contains(r#"<assistant><|tool_call|>[{"name": "f", "#), "{phi}");
}

#[test]
fn tool_choice_none_hides_the_tools_and_reads_no_calls() {
    let model = Model::new(PLAIN, &[]);
    let conversation = Conversation {
        messages: vec![user("q")],
        tools: vec![strict("f", json!({}))],
        tool_choice: ToolChoice::None,
        ..Conversation::default()
    };
    assert_eq!(model.render(&conversation).text, model.prompt(&[user("q")], &[]));
    assert!(!conversation.needs_grammar());
    assert!(conversation.reply_syntax(&model.format, ReplyStart::Fresh).tools.is_empty());
}

#[test]
fn a_response_format_is_told_to_the_model() {
    let response_format = ResponseFormat::Schema(json!({"type": "integer"}));
    let conversation =
        Conversation { messages: vec![user("q")], response_format, ..Default::default() };
    let prompt = Model::new(PLAIN, &[]).render(&conversation).text;
    assert!(
        prompt.starts_with("<system>") && prompt.contains("{\"type\": \"integer\"}</end><user>q")
    );
}

#[test]
fn the_effort_reaches_the_template_unless_its_arguments_say_otherwise() {
    let shown =
        "{{ messages[0].content }} {{ enable_thinking }} {{ thinking }} {{ reasoning_effort }}";
    let choosy = format!(
        "{{% if reasoning_effort == 'low' %}}{{{{ raise_exception('No') }}}}{{% endif %}}{shown}"
    );
    let off = [("enable_thinking".to_owned(), json!(false).into())];
    let own = [("reasoning_effort".to_owned(), json!("own").into())];
    for (template, reasoning_effort, arguments, expected) in [
        (shown, None, &[][..], "q   "),
        (shown, Some(ReasoningEffort::None), &[], "q False False none"),
        (shown, Some(ReasoningEffort::High), &[], "q True True high"),
        (shown, Some(ReasoningEffort::High), &off, "q False  high"),
        (shown, Some(ReasoningEffort::Low), &own, "q True True own"),
        (&choosy, Some(ReasoningEffort::Low), &[], "q True True "),
    ] {
        let (messages, template_arguments) = (vec![user("q")], arguments.into());
        let conversation =
            Conversation { messages, reasoning_effort, template_arguments, ..Default::default() };
        assert_eq!(Model::new(template, &[]).render(&conversation).text, expected);
    }
}

#[test]
fn no_effort_closes_the_reasoning_of_a_model_that_always_thinks() {
    let (messages, reasoning_effort) = (vec![user("q")], Some(ReasoningEffort::None));
    let conversation = Conversation { messages, reasoning_effort, ..Default::default() };
    for (end, expected) in [
        ("<think>\n", "q><think>\n\n</think>\n\n"),
        ("{# </think> #}", "q><think>\n\n</think>\n\n"),
        ("{# [THINK] #}", "q>[THINK][/THINK]"),
        ("", "q>"),
    ] {
        // Jinja drops a template's last line break.
        let rendered = Model::new(format!("{THINKING}{end}\n"), &[]).render(&conversation);
        assert_eq!((rendered.text.as_str(), rendered.may_think), (expected, false));
    }
}

#[test]
fn a_final_message_is_continued_where_it_stops() {
    use ReplyStart::*;
    let thinking = format!("{THINKING}<think>\n\n");
    let reasoned = |text| Message { reasoning: Some("r".into()), ..assistant(text) };
    for (template, last, end, start) in [
        (THINKING, assistant("a "), "a ", MidAnswer),
        (THINKING, assistant(""), "", Fresh),
        (&thinking, assistant(""), "<think>\n", Reasoning),
        (&thinking, assistant("a"), "<think>\n\n</think>\n\na", MidAnswer),
        (&thinking, reasoned(""), "<think>\nr", MidReasoning),
        (&thinking, reasoned("a"), "<think>\nr\n</think>\n\na", MidAnswer),
        (&thinking, assistant("<think>\nr"), "<think>\nr", MidReasoning),
        (THINKING, assistant("<think>r</think>a"), "<think>\nr\n</think>\n\na", MidAnswer),
    ] {
        assert_eq!(continued(template, last), (format!("q>{end}"), start));
    }
}

#[test]
fn a_template_s_own_refusal_stands() {
    let model = Model::new("{{ raise_exception('Never') }}", &[]);
    let mut conversation = Conversation { messages: vec![user("q")], ..Default::default() };
    let outcome = render(&mut conversation, template_of(&model.tokenizer), &model.format);
    assert!(outcome.is_err_and(|error| error.to_string().ends_with("Never")));
}

#[test]
fn tool_choice_none_keeps_the_prompt_of_a_history_with_calls() {
    let (model, tools) = (Model::new(PLAIN, &[]), vec![strict("f", json!({}))]);
    let messages = vec![user("q"), calling([call("1", "f", json!({}))]), result("1", "x")];
    let expected = model.prompt(&messages, &tools);
    let conversation =
        Conversation { messages, tools, tool_choice: ToolChoice::None, ..Default::default() };
    assert_eq!(model.render(&conversation).text, expected);
    assert!(conversation.reply_syntax(&model.format, ReplyStart::Fresh).tools.is_empty());
}

#[test]
fn results_are_sorted_only_where_the_ids_allow() {
    for (calls, results, is_swapped) in [
        (["1", "2"], ["2", "1"], true),
        (["1", "1"], ["1", "1"], false),
        (["1", "2"], ["3", "1"], false),
    ] {
        let calls = calling(calls.map(|id| call(id, "f", json!({}))));
        let messages = [user("q"), calls, result(results[0], "@a"), result(results[1], "@b")];
        let prompt = Model::new(PLAIN, &[]).prompt(&messages, &[]);
        assert_eq!(prompt.find("@b").unwrap() < prompt.find("@a").unwrap(), is_swapped);
    }
}

#[test]
fn a_broken_call_that_comes_back_twice_is_shown_once() {
    for format in CALL_FORMATS {
        let model = Model::writing(format, false);
        let prompt = |text: &str, calls: &[ToolCall]| {
            model.prompt(&[user("q"), Message { calls: calls.into(), ..assistant(text) }], &[])
        };
        let broken = [call("1", "save", r#"{"path": "@oops"#.into())];
        let words = if format.is_bare() { "" } else { "Now." };
        let whole_text = format!("{words}\n{}", tool_text::calls(format, &broken));
        for text in [&whole_text[..], whole_text.split_inclusive("@oops").next().unwrap()] {
            assert_eq!(prompt(text, &broken), prompt(words, &broken));
            // An unstreamed answer has it only as text, perhaps beside a whole call.
            assert!(prompt(text, &[call("2", "save", json!({}))]).contains(text));
        }
    }
}
