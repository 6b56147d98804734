//! Small conversations that show what a template does. They use no text of a client's, and words
//! that no template has in its own.

use serde_json::{Value, json};

use super::template::Template;
use super::{Message, Part, Role, Tool, ToolCall};

pub(super) const TOOL: &str = "weather";
pub(super) const DESCRIPTION: &str = "Nacala";
pub(super) const CITY: &str = "Quelimane";
pub(super) const OTHER_CITY: &str = "Inhambane";
pub(super) const THOUGHT: &str = "Chimoio";
pub(super) const REMARK: &str = "Pemba";
/// Of the length that Mistral's templates demand.
pub(super) const ID: &str = "call00001";

pub(super) fn tool() -> Tool {
    let city = json!({"type": "string", "description": "Where"});
    let parameters = json!({"type": "object", "properties": {"city": city}, "required": ["city"]});
    Tool::new(TOOL.into(), Some(DESCRIPTION.into()), Some(parameters))
}

/// One whose schema has `CITY` only behind a reference.
pub(super) fn tool_with_reference() -> Tool {
    let city =
        json!({"anyOf": [{"$ref": "#/$defs/city"}, {"type": "null"}], "description": "Where"});
    let definitions = json!({"city": {"type": "string", "enum": [CITY]}});
    let parameters = json!({"type": "object", "properties": {"city": city}, "$defs": definitions});
    Tool::new(TOOL.into(), Some(DESCRIPTION.into()), Some(parameters))
}

/// One whose schema has `CITY` only in an option of a `oneOf`.
pub(super) fn tool_with_choice() -> Tool {
    let options = json!([{"type": "number"}, {"type": "string", "enum": [CITY]}]);
    let city = json!({"oneOf": options, "description": "Where"});
    let parameters = json!({"type": "object", "properties": {"city": city}});
    Tool::new(TOOL.into(), Some(DESCRIPTION.into()), Some(parameters))
}

pub(super) fn arguments(city: &str) -> Value {
    json!({"city": city})
}

/// A message for each role, with a word of its own.
pub(super) fn messages(roles: &[Role]) -> Vec<Message> {
    let message = |(index, &role)| Message {
        call_id: (role == Role::Tool).then(|| ID.into()),
        ..Message::text(role, format!("Lichinga{index}"))
    };
    roles.iter().enumerate().map(message).collect()
}

/// A question, an answer that makes these calls, and then a message for each of `rest`.
pub(super) fn history(id: &str, arguments: &[Value], rest: &[Role]) -> Vec<Message> {
    let mut history = messages(&[&[Role::User, Role::Assistant], rest].concat());
    let call =
        |it: &Value| ToolCall { id: Some(id.into()), name: TOOL.into(), arguments: it.clone() };
    history[1].content.clear();
    history[1].calls = arguments.iter().map(call).collect();
    history.iter_mut().filter_map(|it| it.call_id.as_mut()).for_each(|it| *it = id.into());
    history
}

/// A question, a call that has reasoning, and its result.
pub(super) fn reasoned_history() -> Vec<Message> {
    let mut history = history(ID, &[arguments(CITY)], &[Role::Tool]);
    history[1].reasoning = Some(THOUGHT.into());
    history
}

/// The prompt, unless the template raises or leaves out a message's text.
pub(super) fn render(template: Template, messages: &[Message], tools: &[Tool]) -> Option<String> {
    let prompt = template.render(messages, tools, &[]).ok()?;
    let mut parts = messages.iter().flat_map(|message| &message.content);
    parts.all(|part| matches!(part, Part::Text(text) if prompt.contains(text))).then_some(prompt)
}
