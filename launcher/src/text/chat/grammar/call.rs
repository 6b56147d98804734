//! The rule of one tool's call, without the markers around it.

use serde_json::{Value, json};

use super::lark::Lark;
use super::subschema::Subschemas;
use super::xml;
use crate::text::chat::Tool;
use crate::text::grammar::{GrammarError, json_rule};
use crate::text::reply::format::{CallBody, CallFormat};

/// Below the longest tag that the parser reads.
const MAX_NAME_BYTES: usize = 200;

pub(super) struct CallWriter<'a> {
    format: &'a CallFormat,
    lark: &'a Lark,
    /// Whether a JSON answer may start where a call without a marker does. The lexer can then only
    /// follow both if the call is JSON too.
    competes_with_json: bool,
    subschemas: Subschemas,
}

impl<'a> CallWriter<'a> {
    pub fn new(format: &'a CallFormat, lark: &'a Lark, has_json_answer: bool) -> Self {
        let competes_with_json = has_json_answer && format.is_bare();
        Self { format, lark, competes_with_json, subschemas: Subschemas::default() }
    }

    /// A call whose arguments follow the tool's schema.
    pub fn enforced(&mut self, tool: &Tool) -> Result<String, GrammarError> {
        let schema = object_schema(tool)?;
        // This also checks it, with errors that point into the schema as the client wrote it.
        let rule = json_rule(&schema)?;
        let arguments = match self.format.body {
            CallBody::Xml => xml::parameters(&schema, &mut self.subschemas)?,
            CallBody::Object { keys } if self.competes_with_json => {
                let wrap = |arguments| call_schema(tool, keys[0], arguments);
                return json_rule(&self.subschemas.detach(&schema, &schema, wrap)?);
            }
            _ => rule,
        };
        self.with(tool.name(), &arguments)
    }

    pub fn with_any_arguments(&self, tool: &Tool) -> Result<String, GrammarError> {
        let any = json!({"type": "object"});
        match self.format.body {
            CallBody::Xml => self.with(tool.name(), xml::ANY_PARAMETERS),
            CallBody::Object { keys } if self.competes_with_json => {
                json_rule(&call_schema(tool, keys[0], any))
            }
            _ => self.with(tool.name(), &json_rule(&any)?),
        }
    }

    fn with(&self, name: &str, arguments: &str) -> Result<String, GrammarError> {
        let (before, reserved, after) = match self.format.body {
            CallBody::Object { keys } => {
                (format!(r#"{{"name": {}, "{}": "#, json!(name), keys[0]), "", "}")
            }
            CallBody::Named { before, after } => (format!("{before}{name}{after}"), "<[{", ""),
            CallBody::Xml => (format!("<function={name}>\n"), xml::RESERVED, "</function>"),
        };
        check_name(name, reserved)?;
        Ok(format!("{} {arguments} {}", self.lark.literal(&before), self.lark.literal(after)))
    }
}

/// Names are not quoted in every format.
pub(super) fn check_name(name: &str, reserved: &str) -> Result<(), GrammarError> {
    let is_plain = name == name.trim() && !name.contains(|c| c == '\n' || reserved.contains(c));
    if is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    let shown: String = name.chars().take(MAX_NAME_BYTES).collect();
    Err(GrammarError::Invalid(format!("this model's calls cannot hold the name {shown:?}")))
}

/// Arguments are an object, whether or not the schema says so.
fn object_schema(tool: &Tool) -> Result<Value, GrammarError> {
    let nothing = json!({"properties": {}, "additionalProperties": false});
    let mut schema = tool.parameters().cloned().unwrap_or(nothing);
    let is_object = match &schema["type"] {
        Value::Array(names) => names.contains(&json!("object")),
        name => name.is_null() || name == "object",
    };
    if !schema.is_object() || !is_object {
        return Err(GrammarError::Invalid("the parameters must be an object".into()));
    }
    schema["type"] = "object".into();
    Ok(schema)
}

fn call_schema(tool: &Tool, key: &str, arguments: Value) -> Value {
    json!({
        "type": "object",
        "properties": {"name": {"const": tool.name()}, key: arguments},
        "required": ["name", key],
        "additionalProperties": false,
    })
}
