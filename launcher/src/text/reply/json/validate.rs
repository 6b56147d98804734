//! Checks a call that has ended. Its arguments keep their text, and so long numbers their digits.

use std::collections::HashSet;

use serde::de::IgnoredAny;
use serde_json::{Deserializer, Map, Value};

use crate::text::reply::tool_call::ParsedCall;

/// Reads `{"name": …}`, with the arguments under one of `keys`.
pub(super) fn call(object: &str, keys: &[&str]) -> Option<ParsedCall> {
    let call: Map<String, Value> = serde_json::from_str(object).ok()?;
    let name = call.get("name")?.as_str().filter(|name| !name.is_empty())?;
    let raw_members = members(object)?;
    let arguments = match raw_members.iter().find(|(key, _)| keys.contains(&key.as_str())) {
        Some((key, raw)) => match &call[key] {
            Value::Object(_) => members(raw).map(|_| *raw)?,
            Value::String(text) if is_arguments(text) => text,
            Value::Null => "{}",
            _ => return None,
        },
        // Under another key there may be arguments, which a call without any would lose.
        None if call.len() == 1 => "{}",
        None => return None,
    };
    Some(ParsedCall { name: name.into(), arguments: arguments.into() })
}

pub(in crate::text::reply) fn is_arguments(text: &str) -> bool {
    serde_json::from_str::<Map<_, _>>(text).is_ok() && members(text).is_some()
}

/// The keys of a valid object, with their values' raw text. `None` if a key is repeated, as it is
/// when two calls have run together.
fn members(object: &str) -> Option<Vec<(String, &str)>> {
    let (mut rest, mut members, mut keys) = (object, Vec::new(), HashSet::new());
    while let Some(member) = rest.trim_start().strip_prefix(['{', ','])
        && let Some((key, after_key)) = split_off_value(member)
    {
        let (value, after_value) = split_off_value(after_key.trim_start().strip_prefix(':')?)?;
        let key: String = serde_json::from_str(key).ok()?;
        if !keys.insert(key.clone()) {
            return None;
        }
        members.push((key, value.trim_start()));
        rest = after_value;
    }
    Some(members)
}

fn split_off_value(text: &str) -> Option<(&str, &str)> {
    let mut values = Deserializer::from_str(text).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    Some(text.split_at(values.byte_offset()))
}
