//! How a parameter's value is written under a grammar. The grammar and the reader both ask here.

use serde_json::Value;

use super::schema::{Types, parameter_types};
use crate::text::reply::ReplySyntax;
use crate::text::reply::format::CallFormat;

/// Keywords that constrain nothing.
const ANNOTATIONS: [&str; 9] = [
    "$comment",
    "$schema",
    "default",
    "deprecated",
    "description",
    "examples",
    "readOnly",
    "title",
    "writeOnly",
];
/// Bounds the work on references that form a cycle.
const MAX_ALTERNATIVES: usize = 64;

#[derive(Debug, PartialEq)]
pub enum ValueForm<'a> {
    /// Any text. It is a string unless it reads as other JSON.
    Any,
    /// A string without quotes, as the models are trained to write it. `None` is any string.
    Text { choices: Option<Vec<&'a str>>, is_nullable: bool },
    /// JSON, in which a string has its quotes. Nothing else keeps every schema's rules.
    Json,
}

impl<'a> ValueForm<'a> {
    /// References point into `root`.
    pub fn of(schema: &'a Value, root: &'a Value, format: &CallFormat) -> Self {
        match schema == true || (schema.is_object() && keywords(schema).is_empty()) {
            true => Self::Any,
            false => Self::as_text(schema, root, format).unwrap_or(Self::Json),
        }
    }

    /// What the text may stand for, unless it is JSON.
    fn types(&self) -> Option<Types> {
        match self {
            Self::Any => Some(Types::new()),
            Self::Text { is_nullable: false, .. } => Some(["string"].into()),
            Self::Text { is_nullable: true, .. } => Some(["string", "null"].into()),
            Self::Json => None,
        }
    }

    fn as_text(schema: &'a Value, root: &'a Value, format: &CallFormat) -> Option<Self> {
        let is_plain = |text: &str| {
            !text.contains('\n') && !format.separators.iter().any(|it| text.contains(it))
        };
        let (mut choices, mut is_free, mut is_nullable) = (Vec::new(), false, false);
        let mut schemas = vec![schema];
        for _ in 0..MAX_ALTERNATIVES {
            let Some(schema) = schemas.pop() else { break };
            let types = one_or_many(&schema["type"]);
            let allows = |name: &str| types.iter().any(|it| it == name || it.is_null());
            let values = match keywords(schema)[..] {
                ["$ref"] => {
                    schemas.push(target(schema, root)?);
                    continue;
                }
                ["anyOf"] => {
                    schemas.extend(schema["anyOf"].as_array()?);
                    continue;
                }
                ["type"] if types.iter().all(|it| it == "string" || it == "null") => {
                    is_free |= allows("string");
                    is_nullable |= allows("null");
                    continue;
                }
                ["enum"] | ["enum", "type"] => schema["enum"].as_array()?.as_slice(),
                ["const"] | ["const", "type"] => std::slice::from_ref(&schema["const"]),
                _ => return None,
            };
            for value in values {
                match value {
                    Value::Null => is_nullable |= allows("null"),
                    Value::String(text) if allows("string") && is_plain(text) => {
                        choices.push(text.as_str());
                    }
                    _ => return None,
                }
            }
        }
        let choices = (!is_free).then_some(choices);
        let is_text = schemas.is_empty() && choices.as_ref().is_none_or(|all| !all.is_empty());
        is_text.then_some(Self::Text { choices, is_nullable })
    }
}

/// What the text of a tool's parameter may stand for under a grammar, unless it is JSON.
pub(super) fn constrained_types(name: &str, key: &str, syntax: &ReplySyntax) -> Option<Types> {
    let root = syntax.parameters(name);
    if syntax.tool(name).is_some_and(|tool| tool.is_enforced) {
        let declared = resolve(root)["properties"].get(key);
        return declared.map_or(ValueForm::Any, |it| ValueForm::of(it, root, syntax.calls)).types();
    }
    // The text is free, so it may be no more than a string.
    let mut types = parameter_types(key, root);
    types.extend((!types.is_empty()).then_some("string"));
    Some(types)
}

/// The keywords that constrain, sorted.
pub fn keywords(schema: &Value) -> Vec<&str> {
    let keys = schema.as_object().into_iter().flat_map(|all| all.keys()).map(String::as_str);
    let is_ignored = |key: &&str| {
        ANNOTATIONS.contains(key) || ["$defs", "definitions"].contains(key) || key.starts_with("x-")
    };
    let mut keywords: Vec<_> = keys.filter(|key| !is_ignored(key)).collect();
    keywords.sort_unstable();
    keywords
}

/// The schema of a tool's arguments, which may be only a reference to one of its definitions.
pub fn resolve(root: &Value) -> &Value {
    let is_reference = |_: &&Value| matches!(keywords(root)[..], ["$ref"] | ["$ref", "type"]);
    target(root, root).filter(is_reference).unwrap_or(root)
}

/// What a `$ref` names.
pub fn target<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
