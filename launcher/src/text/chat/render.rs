//! A conversation's messages, as chat templates expect them.

use serde_json::{Value, json};

use super::{Message, Part, ToolCall};
use crate::text::llm::{ChatEncoder, ContentPart};
use crate::text::prompt::{Entries, Json};
use crate::text::vision_input::ImageFile;

/// The messages, and their images in order.
pub fn messages(messages: Vec<Message>, encoder: ChatEncoder) -> (Vec<Entries>, Vec<ImageFile>) {
    let mut images = Vec::new();
    let messages = messages.into_iter().map(|it| message(it, encoder, &mut images)).collect();
    (with_one_system_prompt(messages).into_iter().map(entries).collect(), images)
}

/// Merges leading system messages. Templates allow only one, and clients often send two.
fn with_one_system_prompt(mut messages: Vec<Value>) -> Vec<Value> {
    let leading = messages.iter().take_while(|message| message["role"] == "system").count();
    if leading > 1 {
        let contents = messages.drain(..leading).map(|mut message| message["content"].take());
        let contents: Vec<_> = contents.collect();
        let content = match contents.iter().map(Value::as_str).collect::<Option<Vec<_>>>() {
            Some(texts) => texts.join("\n\n").into(),
            None => {
                contents.iter().filter_map(Value::as_array).flatten().cloned().collect::<Value>()
            }
        };
        messages.insert(0, json!({"role": "system", "content": content}));
    }
    messages
}

fn message(message: Message, encoder: ChatEncoder, images: &mut Vec<ImageFile>) -> Value {
    let Message { role, content, name, reasoning, calls, call_id } = message;
    let parts = content.into_iter().map(|part| match part {
        Part::Text(text) => ContentPart::Text(text),
        Part::Image(file) => {
            images.push(file);
            ContentPart::Image
        }
    });
    // Templates search and join the content even beside tool calls.
    let mut message = json!({"role": role.name(), "content": encoder.content(parts.collect())});
    for (key, text) in [("name", name), ("tool_call_id", call_id), ("reasoning_content", reasoning)]
    {
        if let Some(text) = text {
            message[key] = text.into();
        }
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into_iter().map(call).collect();
    }
    message
}

fn call(ToolCall { id, name, arguments }: ToolCall) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

pub fn entries(object: Value) -> Entries {
    match object.into() {
        Json::Object(entries) => entries,
        _ => Entries::new(),
    }
}
