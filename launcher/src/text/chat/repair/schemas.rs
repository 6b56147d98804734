//! Simplifies tools' schemas for a template that writes them in a language of its own, as those of
//! gpt-oss and Gemma 4 do. These know no `$ref` or `anyOf`, and would show such a parameter without
//! a type. A grammar still follows the schema as it was sent.

use serde_json::{Map, Value, json};

use crate::text::chat::{Tool, tool_text};
use crate::text::reply::xml_form::target;

/// Of the definitions that are copied into one request's tools. Further references stay as they are.
const MAX_COPIED_BYTES: usize = 256 << 10;
const MAX_NESTED_REFERENCES: usize = 8;

pub(in crate::text::chat) fn with_plain_schemas(tools: &[Tool]) -> Vec<Tool> {
    let mut copied_bytes = 0;
    let plain = |tool: &Tool| {
        let mut plain = tool.clone();
        if let Some(root) = tool.parameters() {
            let mut simplifier = Simplifier { root, open: Vec::new(), copied_bytes };
            plain.function["parameters"] = simplifier.schema(root).into();
            copied_bytes = simplifier.copied_bytes;
        }
        plain
    };
    tools.iter().map(plain).collect()
}

struct Simplifier<'a> {
    root: &'a Value,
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
