//! The arguments of a call in Gemma's form: bare keys in the order of the alphabet, as its template
//! writes them, and strings between two markers.
//!
//! The parser reads JSON there too. So a value with rules that this form does not keep, such as a
//! pattern, is written as JSON.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::lark::{Lark, Rule, quoted};
use super::subschema::Subschemas;
use crate::text::grammar::GrammarError;
use crate::text::reply::format::CallFormat;
use crate::text::reply::xml_form::{ValueForm, keywords, resolve, target};

pub(super) const ANY_OBJECT: &str = "any_object";
/// What a bare key cannot hold, beside whitespace.
const RESERVED: &str = ":,{}[]\"<";
/// A list that may or must be longer is left to JSON's grammar, which counts more cheaply.
const MAX_COUNTED_ITEMS: u64 = 100;

pub(super) fn shared_rules(quote: &str, lark: &Lark) -> String {
    [
        &lark.text_until("string_rest", quote),
        &format!("any_string: {} string_rest", lark.literal(quote)),
        r#"any_member: /[^\s:,{}\[\]"<]{1,60}/ ":" any_value"#,
        r#"any_object: "{" (any_member ("," any_member)*)? "}""#,
        r#"any_list: "[" (any_value ("," any_value)*)? "]""#,
        r"ANY_SCALAR: /true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
        "any_value: any_string | any_object | any_list | ANY_SCALAR",
    ]
    .join("\n")
}

/// Writes the rules of one tool.
pub(super) struct BareKeysWriter<'a> {
    /// Sets its rules' names apart from those of other tools.
    tool: usize,
    root: &'a Value,
    format: &'a CallFormat,
    quote: &'a str,
    lark: &'a Lark,
    subschemas: &'a mut Subschemas,
    definitions: Vec<String>,
    /// The rule of each `$ref`.
    references: HashMap<&'a str, String>,
}

impl<'a> BareKeysWriter<'a> {
    pub fn new(
        tool: usize,
        root: &'a Value,
        format: &'a CallFormat,
        quote: &'a str,
        lark: &'a Lark,
        subschemas: &'a mut Subschemas,
    ) -> Self {
        let (definitions, references) = Default::default();
        Self { tool, root, format, quote, lark, subschemas, definitions, references }
    }

    pub fn write(mut self) -> Result<Rule, GrammarError> {
        let object = self.object(resolve(self.root))?;
        let expression = object.map_or_else(|| self.subschemas.json(self.root, self.root), Ok)?;
        Ok(Rule { expression, definitions: self.definitions })
    }

    fn value(&mut self, schema: &'a Value) -> Result<String, GrammarError> {
        let own = match ValueForm::of(schema, self.root, self.format) {
            ValueForm::Any => Some("any_value".into()),
            ValueForm::Text { choices, is_nullable } => {
                let literal =
                    |choice: &str| self.lark.literal(&[self.quote, self.quote].join(choice));
                let text = match choices {
                    Some(choices) => self.subschemas.choice(&choices, literal)?,
                    None => "any_string".into(),
                };
                Some(if is_nullable { or_null(&text) } else { text })
            }
            ValueForm::Json => match (&keywords(schema)[..], schema["type"].as_str()) {
                (["$ref"], _) => self.reference(schema)?,
                (["anyOf"], _) => match schema["anyOf"].as_array().map(Vec::as_slice) {
                    Some([value, null] | [null, value]) if is_null(null) && !is_null(value) => {
                        Some(or_null(&self.value(value)?))
                    }
                    _ => None,
                },
                (_, Some("object")) => self.object(schema)?,
                (_, Some("array")) => self.list(schema)?,
                _ => None,
            },
        };
        own.map_or_else(|| self.subschemas.json(schema, self.root), Ok)
    }

    fn reference(&mut self, schema: &'a Value) -> Result<Option<String>, GrammarError> {
        let Some((pointer, target)) = schema["$ref"].as_str().zip(target(schema, self.root)) else {
            return Ok(None);
        };
        if !self.references.contains_key(pointer) {
            // It has its name first, since it may refer to itself.
            let name = format!("tool{}_reference{}", self.tool, self.references.len());
            self.references.insert(pointer, name.clone());
            let rule = self.value(target)?;
            self.definitions.push(format!("{name}: {rule}"));
        }
        Ok(self.references.get(pointer).cloned())
    }

    /// `None` if the schema has other rules than those of each property.
    fn object(&mut self, schema: &'a Value) -> Result<Option<String>, GrammarError> {
        let properties = schema["properties"].as_object();
        let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
        let is_listed =
            |key: &Value| key.as_str().is_some_and(|it| !schema["properties"][it].is_null());
        if !has_only(schema, &["additionalProperties", "properties", "required", "type"])
            || schema.get("type").is_some_and(|name| name != "object")
            || !required.iter().all(is_listed)
        {
            return Ok(None);
        }
        if properties.is_none_or(Map::is_empty) {
            return Ok(match schema.get("additionalProperties") {
                Some(Value::Bool(false)) => Some(quoted("{}")),
                None | Some(Value::Bool(true)) => Some(ANY_OBJECT.into()),
                Some(_) => None,
            });
        }
        let mut properties = Vec::from_iter(properties.into_iter().flatten());
        properties.sort_by_cached_key(|(key, _)| key.to_lowercase());
        // From the last on: what may come first, and what may follow a comma.
        let (mut firsts, mut rest) = (vec![quoted("}")], quoted("}"));
        for (key, property) in properties.into_iter().rev() {
            let is_required = required.iter().any(|it| it == key);
            if property == false && !is_required {
                continue;
            }
            let member = format!("{} {}", quoted(&written_key(key)), self.value(property)?);
            let member = self.define(member);
            firsts.retain(|_| !is_required);
            firsts.push(format!("{member} {rest}"));
            let repeat = if is_required { "" } else { "?" };
            rest = self.define(format!(r#"("," {member}){repeat} {rest}"#));
        }
        Ok(Some(format!(r#""{{" ({})"#, firsts.join(" | "))))
    }

    /// `None` if the schema has other rules than its length and those of each item.
    fn list(&mut self, schema: &'a Value) -> Result<Option<String>, GrammarError> {
        let count = |key| schema.get(key).map(|it| it.as_u64().unwrap_or(u64::MAX));
        let (least, most) = (count("minItems").unwrap_or(0), count("maxItems"));
        let items = schema.get("items").unwrap_or(&Value::Bool(true));
        if !has_only(schema, &["items", "maxItems", "minItems", "type"])
            || !(items.is_object() || items == true)
            || least.max(most.unwrap_or(0)) > MAX_COUNTED_ITEMS
            || most.is_some_and(|most| most < least.max(2))
        {
            return Ok(None);
        }
        let item = self.value(items)?;
        let item = self.define(item);
        let most = most.map(|most| (most - 1).to_string()).unwrap_or_default();
        let items = format!(r#"{item} ("," {item}){{{},{most}}}"#, least.saturating_sub(1));
        Ok(Some(format!(r#""[" ({items}){} "]""#, if least == 0 { "?" } else { "" })))
    }

    /// Gives a rule a name, by which it can be used twice.
    fn define(&mut self, rule: String) -> String {
        let name = format!("tool{}_rule{}", self.tool, self.definitions.len());
        self.definitions.push(format!("{name}: {rule}"));
        name
    }
}

fn has_only(schema: &Value, known: &[&str]) -> bool {
    keywords(schema).iter().all(|keyword| known.contains(keyword))
}

fn is_null(schema: &Value) -> bool {
    keywords(schema) == ["type"] && schema["type"] == "null"
}

fn or_null(rule: &str) -> String {
    format!(r#"({rule} | "null")"#)
}

/// With its colon, and in JSON's quotes if it must be.
fn written_key(key: &str) -> String {
    match key.is_empty() || key.contains(|it: char| it.is_whitespace() || RESERVED.contains(it)) {
        true => format!("{}:", Value::from(key)),
        false => format!("{key}:"),
    }
}
