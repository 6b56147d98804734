//! The rule of one tool's call, without the markers around it.

use serde_json::{Value, json};

use super::bare_keys::{self, BareKeysWriter};
use super::lark::{Lark, Rule};
use super::subschema::Subschemas;
use super::{channels, xml};
use crate::text::chat::Tool;
use crate::text::grammar::{GrammarError, json_rule};
use crate::text::reply::format::{CallBody, CallFormat};

/// Below the longest tag that the parser reads.
const MAX_NAME_BYTES: usize = 200;
/// As Mistral's models write it. The client gets one of ours.
const CALL_ID: &str = "/[a-zA-Z0-9]{9}/";

pub(super) struct CallWriter<'a> {
    format: &'a CallFormat,
    lark: &'a Lark,
    /// Whether a JSON answer may start where a call without a marker does. The lexer can then only
    /// follow both if the call is JSON too.
    competes_with_json: bool,
    subschemas: Subschemas,
    /// How many tools have rules of their own, whose names must differ.
    tools: usize,
}

impl<'a> CallWriter<'a> {
    pub fn new(format: &'a CallFormat, lark: &'a Lark, has_json_answer: bool) -> Self {
        let competes_with_json = has_json_answer && format.is_bare();
        Self { format, lark, competes_with_json, subschemas: Subschemas::default(), tools: 0 }
    }

    /// A call whose arguments follow the tool's schema.
    pub fn enforced(&mut self, tool: &Tool) -> Result<Rule, GrammarError> {
        let Self { format, lark, .. } = *self;
        let schema = object_schema(tool)?;
        // This also checks it, with errors that point into the schema as the client wrote it.
        let rule = json_rule(&schema)?;
        let arguments = match (&format.body, format.body.parameter_tags()) {
            (_, Some(tags)) => {
                xml::parameters(&schema, format, tags, lark, &mut self.subschemas)?.into()
            }
            (CallBody::BareKeys { quote, .. }, _) => {
                self.tools += 1;
                let subschemas = &mut self.subschemas;
                BareKeysWriter::new(self.tools, &schema, format, quote, lark, subschemas).write()?
            }
            (CallBody::Object { keys }, _) if self.competes_with_json => {
                let wrap = |arguments| call_schema(tool, keys[0], arguments);
                return Ok(json_rule(&self.subschemas.detach(&schema, &schema, wrap)?)?.into());
            }
            _ => Rule::from(rule),
        };
        Ok(Rule { expression: self.with(tool.name(), &arguments.expression)?, ..arguments })
    }

    pub fn with_any_arguments(&self, tool: &Tool) -> Result<Rule, GrammarError> {
        let any = json!({"type": "object"});
        let expression = match self.format.body {
            CallBody::Xml | CallBody::KeyValue(_) => self.with(tool.name(), xml::ANY_PARAMETERS),
            CallBody::BareKeys { .. } => self.with(tool.name(), bare_keys::ANY_OBJECT),
            CallBody::Object { keys } if self.competes_with_json => {
                json_rule(&call_schema(tool, keys[0], any))
            }
            _ => self.with(tool.name(), &json_rule(&any)?),
        };
        expression.map(Rule::from)
    }

    fn with(&self, name: &str, arguments: &str) -> Result<String, GrammarError> {
        let literal = |parts: &[&str]| self.lark.literal(&parts.concat());
        let (before, reserved, after) = match self.format.body {
            CallBody::Object { keys } => {
                (literal(&[&format!(r#"{{"name": {}, "{}": "#, json!(name), keys[0])]), "", "}")
            }
            CallBody::Named { before, id: None, after } => {
                (literal(&[before, name, after]), "<[{", "")
            }
            CallBody::Named { before, id: Some(marker), after } => {
                let id = format!("({} {CALL_ID})?", literal(&[marker]));
                (format!("{} {id} {}", literal(&[before, name]), literal(&[after])), "<[{", "")
            }
            CallBody::Xml => (literal(&["<function=", name, ">\n"]), xml::RESERVED, "</function>"),
            CallBody::KeyValue(tags) => (literal(&[name, tags.gap]), "<{", ""),
            CallBody::BareKeys { before, .. } => (literal(&[before, name]), "<{", ""),
            CallBody::Message if name.contains(char::is_whitespace) => return Err(unfit(name)),
            CallBody::Message => (channels::call_header(name, self.lark), "<", ""),
        };
        check_name(name, reserved)?;
        Ok(format!("{before} {arguments} {}", literal(&[after])))
    }
}

/// Names are not quoted in every format.
pub(super) fn check_name(name: &str, reserved: &str) -> Result<(), GrammarError> {
    let is_plain = name == name.trim() && !name.contains(|c| c == '\n' || reserved.contains(c));
    let fits = is_plain && (1..=MAX_NAME_BYTES).contains(&name.len());
    if fits { Ok(()) } else { Err(unfit(name)) }
}

fn unfit(name: &str) -> GrammarError {
    let shown: String = name.chars().take(MAX_NAME_BYTES).collect();
    GrammarError::Invalid(format!("this model's calls cannot hold the name {shown:?}"))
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
