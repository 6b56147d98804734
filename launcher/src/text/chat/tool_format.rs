//! Detects whether a chat template uses a tool-call format that we parse.

use serde_json::{Value, json};

use super::render::entries;
use crate::text::prompt::{ChatTemplates, TemplateInput};
use crate::text::reply::{Piece, ReplyParser, StopReason};

const CALL: &str = "<tool_call>";
const CALL_END: &str = "</tool_call>";
/// An argument that no template has in its own text.
const CITY: &str = "Quelimane";

/// Other formats use the same outer tags, so this looks inside them, at the template's instructions
/// and at how it writes an earlier call. It uses no text of the client's, which could hold a tag.
pub fn supports_tool_calls(templates: &ChatTemplates) -> bool {
    let city = json!({"type": "string", "description": "Where"});
    let parameters = json!({"type": "object", "properties": {"city": city}, "required": ["city"]});
    let function = json!({"name": "weather", "description": "Forecast", "parameters": parameters});
    let tool = json!({"type": "function", "function": function});
    let render = |messages: &[Value]| {
        let text = templates.render(&TemplateInput {
            tool_choice: None,
            messages: &messages.iter().cloned().map(entries).collect::<Vec<_>>(),
            tools: Some(&[entries(tool.clone())]),
            arguments: &[],
            now: Default::default(),
        });
        text.ok()
    };
    let question = json!({"role": "user", "content": "Hello"});
    if !render(std::slice::from_ref(&question)).is_some_and(|text| instructs_in_known_format(&text))
    {
        return false;
    }

    let arguments = json!({"city": CITY});
    // Some templates take the arguments as an object, and some as its text.
    let histories = [arguments.clone(), arguments.to_string().into()].map(|arguments| {
        let function = json!({"name": "weather", "arguments": arguments});
        let call = json!({"id": "call00001", "type": "function", "function": function});
        render(&[
            question.clone(),
            json!({"role": "assistant", "content": "", "tool_calls": [call]}),
        ])
    });
    let shown: Vec<_> = histories.iter().flatten().filter(|text| text.contains(CITY)).collect();
    shown.is_empty() || shown.iter().any(|text| parses_back(text, &tool, &arguments))
}

fn instructs_in_known_format(prompt: &str) -> bool {
    let bodies = prompt.split(CALL).skip(1).filter_map(|rest| rest.split_once(CALL_END));
    // The tags also stand in sentences, with only words between them.
    let examples: Vec<_> = bodies
        .map(|(body, _)| body.trim())
        .filter(|it| it.contains(['<', '{', '[', '(']))
        .collect();
    let is_hermes =
        |it: &str| it.starts_with('{') && it.contains("name") && it.contains("arguments");
    let is_known = |it: &&str| is_hermes(it) || it.starts_with("<function=");
    prompt.contains(CALL) && (examples.is_empty() || examples.iter().any(is_known))
}

fn parses_back(history: &str, tool: &Value, expected: &Value) -> bool {
    let Some(start) = history.find(CITY).and_then(|at| history[..at].rfind(CALL)) else {
        return false;
    };
    let mut parser = ReplyParser::new("", std::slice::from_ref(tool));
    let mut pieces = parser.push(&history[start..]);
    pieces.extend(parser.finish(StopReason::Eos));
    matches!(pieces.first(), Some(Piece::ToolCall { arguments, .. })
        if serde_json::from_str::<Value>(arguments).is_ok_and(|read| read == *expected))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::prompt::fixtures;

    const HERMES_RULE: &str = r#"<tool_call>{"name": NAME, "arguments": {…} }</tool_call>"#;
    const XML_RULE: &str =
        "<tool_call><function=F><parameter=K>V</parameter></function></tool_call>";
    const GLM_RULE: &str =
        "<tool_call>{name}\n<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>";
    const VAGUE_RULE: &str = "Put each call between <tool_call> and </tool_call>.";

    const HERMES: &str = "<tool_call>{{ call | tojson }}</tool_call>";
    const HERMES_OF_TEXT: &str =
        r#"<tool_call>{"name": "{{ call.name }}", "arguments": {{ call.arguments }} }</tool_call>"#;
    const XML: &str = "<tool_call><function={{ call.name }}><parameter=city>\
        {{ call.arguments.city }}</parameter></function></tool_call>";
    const GLM: &str = "<tool_call>{{ call.name }}\n<arg_key>city</arg_key>\
        <arg_value>{{ call.arguments.city }}</arg_value></tool_call>";
    const PYTHON: &str = "<tool_call>{{ call.name }}(city='{{ call.arguments.city }}')</tool_call>";
    const OTHER_KEY: &str = r#"<tool_call>{"name": "{{ call.name }}",
        "parameters": {{ call.arguments | tojson }} }</tool_call>"#;

    fn passes(rule: &str, call: &str) -> bool {
        let each = "{% for message in messages %}{% for it in message.tool_calls or [] %}\
            {% set call = it.function %}";
        let template = [rule, each, call, "{% endfor %}<|end|>{% endfor %}"].concat();
        let tokenizer = fixtures::byte_level(json!({"chat_template": template}));
        supports_tool_calls(tokenizer.chat_templates().unwrap())
    }

    #[test]
    fn the_two_formats_pass() {
        for (rule, call) in [
            (HERMES_RULE, HERMES),
            (HERMES_RULE, HERMES_OF_TEXT),
            (HERMES_RULE, ""),
            (XML_RULE, XML),
            (XML_RULE, ""),
            (VAGUE_RULE, XML),
        ] {
            assert!(passes(rule, call), "{rule} {call}");
        }
    }

    #[test]
    fn other_formats_in_the_same_tags_do_not() {
        for (rule, call) in [
            (GLM_RULE, GLM),
            (GLM_RULE, ""),
            (VAGUE_RULE, GLM),
            (VAGUE_RULE, PYTHON),
            (VAGUE_RULE, OTHER_KEY),
            (HERMES_RULE, "[CALLS]{{ call | tojson }}"),
            ("No tools.", HERMES),
        ] {
            assert!(!passes(rule, call), "{rule} {call}");
        }
    }
}
