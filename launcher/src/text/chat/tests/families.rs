//! Prompts under short templates that have the ways of gpt-oss's, Gemma 4's and Mistral's.

use super::*;
use crate::text::reply::format::*;

/// Shows one call of a message, and only the top of a schema.
const CHANNELS: &str = "effort {{ reasoning_effort }}\
    {% for it in tools or [] %} // {{ it.function.description }}\
    {% for key, value in it.function.parameters.properties.items() %} {{ key }}: {{ value.type }}\
    {% if value.enum %} of {{ value.enum | join }}{{ ' or ' + value.default | default('') }}{% endif %}\
    {% endfor %}{% endfor %}\
    {% for it in messages %}\
    {% if '<|channel|>' in it.content or (it.content and it.thinking and it.tool_calls) \
    or (it.role == 'tool' and not loop.previtem.tool_calls) %}{{ raise_exception('No') }}{% endif %}\
    {% if it.tool_calls %}{% set call = it.tool_calls[0].function %}{% if it.thinking %}\
    <|start|>assistant<|channel|>analysis<|message|>{{ it.thinking }}<|end|>{% endif %}\
    <|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>\
    {{ call.arguments | tojson }}<|call|>\
    {% else %}<|start|>{{ it.role }}<|message|>{{ it.content }}<|end|>{% endif %}\
    {% endfor %}<|start|>assistant";

/// Shows a message's text after the results of its calls.
const TURNS: &str = "{{ tools | tojson }}{% for it in messages if it.role != 'tool' %}\
    {% if it.role != 'assistant' %}<{{ it.role }}>{% endif %}\
    {% if it.reasoning_content %}<|channel>thought\n{{ it.reasoning_content }}<channel|>{% endif %}\
    {% for call in it.tool_calls or [] %}<|tool_call>call:{{ call.function.name }}{{ '{' }}\
    {% for key, value in call.function.arguments.items() %}{{ key }}:<|\"|>{{ value }}<|\"|>{% endfor %}\
    }<tool_call|>{% endfor %}\
    {% for result in messages if it.tool_calls and result.role == 'tool' %}\
    <|tool_response>{{ result.content }}{% endfor %}{{ it.content }}{% endfor %}\
    {% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}";

/// Takes reasoning only as a part of the content, and is switched by the effort.
const PARTS: &str = "{% if reasoning_effort | default('none') not in ['none', 'high'] %}\
    {{ raise_exception('No') }}{% endif %}{{ reasoning_effort }}:{% for it in messages %}\
    {% if it.content is string %}{{ it.content }}{% else %}{% for part in it.content %}\
    {% if part.thinking %}[THINK]{{ part.thinking }}[/THINK]{% else %}{{ part.text }}{% endif %}\
    {% endfor %}{% endif %}{% endfor %}";

fn with_effort(template: &str, effort: ReasoningEffort, rest: &[Message]) -> (String, bool) {
    let conversation = Conversation {
        messages: [&[user("q")], rest].concat(),
        continues_last_message: !rest.is_empty(),
        reasoning_effort: Some(effort),
        ..Conversation::default()
    };
    let rendered = Model::new(template, &[]).render(&conversation);
    (rendered.text, rendered.may_think)
}

fn reasoned(text: &str, calls: &[ToolCall]) -> Message {
    Message { reasoning: Some("r".into()), calls: calls.into(), ..assistant(text) }
}

#[test]
fn their_formats_are_found_in_their_templates() {
    for (template, calls) in [(CHANNELS, &HARMONY), (TURNS, &GEMMA_4)] {
        let format = Model::new(template, &[]).format;
        let found = (format.calls, format.think, format.with_tools.lists_tools);
        assert_eq!(found, (calls, Some(calls.usual_think()), true));
    }
}

#[test]
fn a_harmony_history_has_one_call_a_message_and_no_headers_in_its_text() {
    let calls = ["1", "2"].map(|id| call(id, "f", json!({"a": id})));
    let raw =
        "<|channel|>analysis<|message|>x<|end|><|start|>assistant<|channel|>final<|message|>y";
    let messages = [
        user("q"),
        reasoned("t", &calls),
        result("2", "two"),
        result("1", "one"),
        assistant(raw),
        result("3", "three"),
    ];
    let prompt = Model::new(CHANNELS, &[]).prompt(&messages, &[]);
    let expected = [
        "user<|message|>q<|end|>",
        "assistant<|channel|>analysis<|message|>r\n\nt<|end|>",
        r#"assistant to=functions.f<|channel|>commentary json<|message|>{"a": "1"}<|call|>"#,
        "tool<|message|>one<|end|>",
        r#"assistant to=functions.f<|channel|>commentary json<|message|>{"a": "2"}<|call|>"#,
        "tool<|message|>two<|end|>",
        "assistant<|message|>y<|end|>",
        "user<|message|><tool_response>\nthree\n</tool_response><|end|>",
        "assistant",
    ];
    assert_eq!(Vec::from_iter(prompt.split("<|start|>").skip(1)), expected);
}

#[test]
fn a_schema_is_simplified_only_for_a_template_that_would_lose_some_of_it() {
    let size = json!({"anyOf": [{"$ref": "#/$defs/size"}, {"type": "null"}], "default": 2});
    let properties = json!({"size": size, "again": {"$ref": "#"}});
    let definitions = json!({"size": {"type": "integer", "enum": [1, 2]}});
    let schema = json!({"type": "object", "properties": properties, "$defs": definitions});
    let prompt =
        |template| Model::new(template, &[]).prompt(&[user("q")], &[tool("f", schema.clone())]);
    let start = "effort  // Does it. size: integer of 12 or 2 again: object<|start|>user";
    assert!(prompt(CHANNELS).starts_with(start), "{}", prompt(CHANNELS));
    assert!(prompt(TURNS).contains(&tool_text::json(&schema)));
}

#[test]
fn an_effort_becomes_the_nearest_that_the_model_knows() {
    use ReasoningEffort::{High, Low, Minimal};
    let start = "<|start|>user<|message|>q<|end|><|start|>assistant";
    let thought = |text| format!("<|channel|>analysis<|message|>{text}<|end|><|start|>assistant");
    let answer = "<|channel|>final<|message|>a";
    for (effort, rest, expected, may_think) in [
        (High, vec![], format!("high{start}"), true),
        (Minimal, vec![], format!("low{start}"), true),
        (ReasoningEffort::None, vec![], format!("low{start}{}", thought("")), false),
        (Low, vec![assistant("a")], format!("low{start}{answer}"), false),
        (Low, vec![reasoned("a", &[])], format!("low{start}{}{answer}", thought("r")), false),
    ] {
        assert_eq!(with_effort(CHANNELS, effort, &rest), (format!("effort {expected}"), may_think));
    }
    assert_eq!(with_effort(PARTS, Low, &[]).0, "high:q");
    assert_eq!(with_effort(PARTS, ReasoningEffort::None, &[]).0, "none:q");
    let may_think = |effort| with_effort(TURNS, effort, &[]).1;
    assert_eq!([Low, ReasoningEffort::None].map(may_think), [true, false]);
}

#[test]
fn text_stays_before_the_calls_that_follow_it() {
    let messages = [user("q"), reasoned("t", &[call("1", "f", json!({}))]), result("1", "x")];
    let prompt = Model::new(TURNS, &[]).prompt(&messages, &[]);
    let turn = "<|channel>thought\nr<channel|>t<|tool_call>call:f{}<tool_call|><|tool_response>x<|";
    assert!(prompt.contains(turn), "{prompt}");
}

#[test]
fn reasoning_is_a_part_of_the_content_for_a_template_that_reads_it_only_there() {
    let prompt = Model::new(PARTS, &[]).prompt(&[user("q"), reasoned("a", &[]), user("u")], &[]);
    assert_eq!(prompt, ":q[THINK]r[/THINK]au");
}
