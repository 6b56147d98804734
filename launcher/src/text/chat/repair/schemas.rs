//! Simplifies tools' schemas for a template that writes them in a language of its own, as those of
//! gpt-oss and Gemma 4 do. These know no `$ref` or `anyOf`, and would show such a parameter without
//! a type. A grammar still follows the schema as it was sent.

use serde_json::{Map, Value, json};

use crate::text::chat::{Tool, tool_text};
use crate::text::reply::xml_form::target;

/// Of the definitions that are copied into one request's tools. Further references stay as they are.
const MAX_COPIED_BYTES: usize = 256 << 10;
const MAX_NESTED_REFERENCES: usize = 8;

/// `shows_choices` is whether the template knows `oneOf`.
pub(in crate::text::chat) fn with_plain_schemas(tools: &[Tool], shows_choices: bool) -> Vec<Tool> {
    let mut copied_bytes = 0;
    let plain = |tool: &Tool| {
        let mut plain = tool.clone();
        // These templates join it to other text, or print Python's `None`.
        if plain.function.get("description").is_none_or(Value::is_null) {
            plain.function.insert("description".into(), "".into());
        }
        if let Some(root) = tool.parameters() {
            let mut simplifier = Simplifier { root, shows_choices, open: Vec::new(), copied_bytes };
            plain.function["parameters"] = simplifier.schema(root).into();
            copied_bytes = simplifier.copied_bytes;
        }
        plain
    };
    tools.iter().map(plain).collect()
}

struct Simplifier<'a> {
    root: &'a Value,
    shows_choices: bool,
    /// The definitions that are being copied.
    open: Vec<&'a Value>,
    copied_bytes: usize,
}

impl<'a> Simplifier<'a> {
    fn schema(&mut self, schema: &'a Value) -> Map<String, Value> {
        let (mut plain, mut inner) = (Map::new(), Map::new());
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let (keyword, value) = match (keyword.as_str(), value) {
                ("$ref", _) if self.copy_definition(schema, &mut inner) => continue,
                ("$defs" | "definitions", _) => continue,
                ("anyOf" | "oneOf" | "allOf", Value::Array(options)) => {
                    let (nulls, others): (Vec<_>, Vec<_>) =
                        options.iter().partition(|option| option["type"] == "null");
                    if let [only] = others[..] {
                        inner.extend(self.schema(only));
                        inner.extend(nulls.first().map(|_| ("nullable".into(), true.into())));
                        continue;
                    }
                    let options = options.iter().map(|option| Value::from(self.schema(option)));
                    (if keyword == "allOf" { "allOf" } else { "oneOf" }, options.collect())
                }
                ("const", _) => ("enum", json!([value])),
                ("items", Value::Object(_)) => ("items", self.schema(value).into()),
                ("properties", Value::Object(properties)) => {
                    let each =
                        properties.iter().map(|(key, it)| (key, Value::from(self.schema(it))));
                    ("properties", each.collect())
                }
                (keyword, value) => (keyword, value.clone()),
            };
            plain.insert(keyword.into(), value);
        }
        for (keyword, value) in inner {
            plain.entry(keyword).or_insert(value);
        }
        separate_null(&mut plain);
        if !self.shows_choices {
            take_first_choice(&mut plain);
        }
        // gpt-oss's template adds such a default to a string.
        if plain.contains_key("enum") || plain.contains_key("oneOf") {
            plain.entry("default").and_modify(|it| *it = tool_text::unquoted(it).into());
        }
        plain
    }

    /// False if the reference leads nowhere, or to too much. Inside itself a definition is only
    /// its type.
    fn copy_definition(&mut self, schema: &Value, into: &mut Map<String, Value>) -> bool {
        let target = target(schema, self.root).filter(|_| self.copied_bytes < MAX_COPIED_BYTES);
        let Some(target) = target else { return false };
        let is_open = self.open.iter().any(|&open| std::ptr::eq(open, target));
        if is_open || self.open.len() == MAX_NESTED_REFERENCES {
            into.extend(target.get("type").map(|name| ("type".into(), name.clone())));
            return true;
        }
        self.copied_bytes += target.to_string().len();
        self.open.push(target);
        into.extend(self.schema(target));
        self.open.pop();
        true
    }
}

/// Turns a null among the types or the values into `nullable`, and several types into a `oneOf`.
fn separate_null(schema: &mut Map<String, Value>) {
    for (keyword, null) in [("type", json!("null")), ("enum", Value::Null)] {
        let Some(Value::Array(list)) = schema.get_mut(keyword) else { continue };
        if list.contains(&null) && list.iter().any(|it| *it != null) {
            list.retain(|it| *it != null);
            schema.insert("nullable".into(), true.into());
        }
    }
    match schema.get("type").and_then(Value::as_array).cloned().as_deref() {
        None | Some([]) => {}
        Some([only]) => drop(schema.insert("type".into(), only.clone())),
        Some(types) => {
            schema.shift_remove("type");
            schema.entry("oneOf").or_insert(types.iter().map(|it| json!({"type": it})).collect());
        }
    }
}

/// The first option stands for a `oneOf`, and the description has the others.
fn take_first_choice(schema: &mut Map<String, Value>) {
    let Some(Value::Array(options)) = schema.shift_remove("oneOf") else { return };
    let Some((Value::Object(first), others)) = options.split_first() else { return };
    for (keyword, value) in first {
        schema.entry(keyword).or_insert_with(|| value.clone());
    }
    let mut words = Vec::from_iter(schema.get("description").map(tool_text::unquoted));
    words.extend(others.iter().map(|other| format!("(or {})", tool_text::json(other))));
    schema.insert("description".into(), words.join(" ").into());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain(parameter: Value, shows_choices: bool) -> Value {
        let mut tool = Tool::new("f".into(), None, Some(json!({"properties": {"a": parameter}})));
        // A client's tool may lack the key altogether.
        tool.function.shift_remove("description");
        let function = with_plain_schemas(&[tool], shows_choices).remove(0).function;
        assert_eq!(function["description"], "");
        function["parameters"]["properties"]["a"].clone()
    }

    #[test]
    fn every_parameter_gets_one_type() {
        let optional = json!({"type": ["string", "null"], "enum": ["x", null]});
        assert_eq!(
            plain(optional, true),
            json!({"type": "string", "enum": ["x"], "nullable": true})
        );
        let either = json!({"type": ["string", "number"], "description": "It"});
        let options = json!([{"type": "string"}, {"type": "number"}]);
        assert_eq!(plain(either.clone(), true), json!({"oneOf": options, "description": "It"}));
        let description = r#"It (or {"type": "number"})"#;
        assert_eq!(plain(either, false), json!({"type": "string", "description": description}));
    }
}
