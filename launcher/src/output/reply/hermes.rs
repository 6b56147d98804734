//! `{"name": …, "arguments": {…}}`, the call of Hermes, Qwen2.5 and Qwen3.

use serde::de::IgnoredAny;
use serde_json::{Deserializer, Map, Value};

/// The call's name, and its arguments in the model's own spelling, which keeps long numbers whole.
pub(super) fn parse(body: &str) -> Option<(String, String)> {
    let call: Map<String, Value> = serde_json::from_str(body).ok()?;
    let name = call.get("name")?.as_str()?;
    let arguments = match call.get("arguments") {
        Some(Value::Object(_)) => spelling_of_arguments(body)?,
        Some(Value::String(text)) if serde_json::from_str::<Map<_, _>>(text).is_ok() => text,
        // Under another key there may be arguments, which a call without any would lose.
        None if call.len() == 1 => "{}",
        Some(Value::Null) => "{}",
        _ => return None,
    };
    Some((name.into(), arguments.into()))
}

fn spelling_of_arguments(object: &str) -> Option<&str> {
    let mut rest = object;
    let mut arguments = None;
    while let Some(member) = rest.trim_start().strip_prefix(['{', ',']) {
        let (key, after_key) = split_off_value(member)?;
        let (value, after_value) = split_off_value(after_key.trim_start().strip_prefix(':')?)?;
        if serde_json::from_str::<String>(key).ok()? == "arguments" {
            arguments = Some(value.trim_start());
        }
        rest = after_value;
    }
    arguments
}

fn split_off_value(text: &str) -> Option<(&str, &str)> {
    let mut values = Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    Some(text.split_at(values.byte_offset()))
}
