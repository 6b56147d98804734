//! Which format a model is found to have, from its template and its vocabulary.

use super::*;
use crate::text::reply::format::*;

const HERMES_RULE: &str = r#"<tool_call>{"name": NAME, "arguments": {…} }</tool_call>"#;
const XML_RULE: &str = "<tool_call><function=F><parameter=K>V</parameter></function></tool_call>";
const GLM_RULE: &str =
    "<tool_call>{name}\n<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>";
const VAGUE_RULE: &str = "Put each call between <tool_call> and </tool_call>.";
const LIST: &str = "{{ tools | tojson }}";

const HERMES_CALL: &str = "<tool_call>{{ call | tojson }}</tool_call>";
const HERMES_OF_TEXT: &str =
    r#"<tool_call>{"name": "{{ call.name }}", "arguments": {{ call.arguments }} }</tool_call>"#;
const XML_CALL: &str = "<tool_call><function={{ call.name }}><parameter=city>\
    {{ call.arguments.city }}</parameter></function></tool_call>";
const GLM_CALL: &str = "<tool_call>{{ call.name }}\n<arg_key>city</arg_key>\
    <arg_value>{{ call.arguments.city }}</arg_value></tool_call>";
const PYTHON: &str = "<tool_call>{{ call.name }}(city='{{ call.arguments.city }}')</tool_call>";
const OTHER_KEY: &str = r#"<tool_call>{"name": "{{ call.name }}",
    "parameters": {{ call.arguments | tojson }} }</tool_call>"#;

/// The format, and whether the template is left to show the tools.
fn detect(rule: &str, call: &str) -> (&'static CallFormat, bool) {
    let each = "{% for message in messages %}{{ message.content }}\
        {% for it in message.tool_calls or [] %}{% set call = it.function %}";
    let format =
        Model::new([rule, each, call, "{% endfor %}<|end|>{% endfor %}"].concat(), &[]).format;
    (format.calls, format.with_tools.lists_tools)
}

#[test]
fn a_template_that_teaches_or_writes_a_known_format_shows_its_own_tools() {
    let named = "[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}";
    let rows: [(&str, &str, &CallFormat); 12] = [
        (GLM_RULE, GLM_CALL, &GLM_4_7),
        (GLM_RULE, "", &GLM_4_7),
        (VAGUE_RULE, &GLM_CALL.replace("key><", "key>\n<"), &GLM_4_5),
        (HERMES_RULE, HERMES_CALL, &HERMES),
        (HERMES_RULE, HERMES_OF_TEXT, &HERMES),
        (HERMES_RULE, "", &HERMES),
        (XML_RULE, XML_CALL, &QWEN_XML),
        (XML_RULE, "", &QWEN_XML),
        (VAGUE_RULE, XML_CALL, &QWEN_XML),
        (LIST, named, &MISTRAL_ARGS),
        (LIST, &named.replace("[ARGS]", "[CALL_ID]{{ it.id }}[ARGS]"), &MISTRAL_ARGS),
        (LIST, "[TOOL_CALLS] [{{ call | tojson }}]", &MISTRAL_LIST),
    ];
    for (rule, call, format) in rows {
        assert_eq!(detect(rule, call), (format, true), "{rule} {call}");
    }
}

#[test]
fn any_other_is_taught_hermes_format() {
    for (rule, call) in [
        (VAGUE_RULE, PYTHON),
        (VAGUE_RULE, OTHER_KEY),
        (HERMES_RULE, "[CALLS]{{ call | tojson }}"),
        (LIST, "[CALLS]{{ call | tojson }}"),
        ("No tools.", HERMES_CALL),
    ] {
        assert_eq!(detect(rule, call), (&HERMES, false), "{rule} {call}");
    }
}

#[test]
fn the_vocabulary_decides_where_the_template_says_nothing() {
    let rows: [(&[&str], &CallFormat, Option<&ThinkTags>); 7] = [
        (&["<|channel|>", "<|message|>", "<|call|>", "<|end|>"], &HARMONY, Some(&HARMONY_THINK)),
        (&["<|tool_call>", "<tool_call|>", "<|\"|>", "<channel|>"], &GEMMA_4, Some(&GEMMA_THINK)),
        (&[], &HERMES, None),
        (&["<|python_tag|>", "<think>", "</think>"], &HERMES, Some(&THINK)),
        (&["<|tool_call|>", "<|/tool_call|>"], &PHI_4_MINI, None),
        (&["[TOOL_CALLS]"], &MISTRAL_LIST, None),
        (&["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"], &MISTRAL_ARGS, Some(&MISTRAL_THINK)),
    ];
    for (special, calls, think) in rows {
        let format = Model::new(PLAIN, special).format;
        assert_eq!((format.calls, format.think, format.always_thinks), (calls, think, false));
    }
}
