//! The parameters of a call in Qwen's XML or GLM's, in the order of their schema.

use serde_json::{Map, Value};

use super::call::check_name;
use super::lark::Lark;
use super::subschema::Subschemas;
use crate::text::grammar::GrammarError;
use crate::text::reply::format::{CallFormat, ParameterTags};
use crate::text::reply::xml_form::{ValueForm, resolve};

/// What a name cannot hold.
pub(super) const RESERVED: &str = "<>";
pub(super) const ANY_PARAMETERS: &str = "any_parameter*";
/// Rules about the arguments as a whole, which a list of parameters cannot keep.
const UNSUPPORTED: [&str; 10] = [
    "$ref",
    "allOf",
    "anyOf",
    "const",
    "enum",
    "maxProperties",
    "minProperties",
    "oneOf",
    "patternProperties",
    "propertyNames",
];

pub(super) fn shared_rules(tags: ParameterTags, lark: &Lark) -> String {
    let [open, close, gap] = [tags.key.open, tags.key.close, tags.gap].map(|it| lark.literal(it));
    let text = lark.text_until("xml_text", tags.value_end);
    format!("any_parameter: {open} /[^\\s<>]{{1,60}}/ {close} xml_text {gap}\n{text}")
}

pub(super) fn parameters(
    root: &Value,
    format: &CallFormat,
    tags: ParameterTags,
    lark: &Lark,
    subschemas: &mut Subschemas,
) -> Result<String, GrammarError> {
    let (schema, none) = (resolve(root), Map::new());
    let refusal = |keyword: &str, problem: &str| GrammarError::Keyword {
        keyword: keyword.into(),
        at: "#".into(),
        problem: format!("{problem}, since this model writes each argument in a tag of its own"),
    };
    if let Some(keyword) = UNSUPPORTED.into_iter().find(|&it| schema.get(it).is_some()) {
        return Err(refusal(keyword, "is not supported"));
    }
    let properties = schema["properties"].as_object().unwrap_or(&none);
    let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
    if !required.iter().filter_map(Value::as_str).all(|key| properties.contains_key(key)) {
        return Err(refusal("required", "can only name properties that are listed"));
    }
    if properties.is_empty() {
        return match schema.get("additionalProperties") {
            Some(Value::Bool(false)) => Ok(String::new()),
            // This is how a tool without parameters is written.
            None if schema.get("properties").is_some() => Ok(String::new()),
            Some(values) if ValueForm::of(values, root, format) != ValueForm::Any => {
                Err(refusal("additionalProperties", "needs `properties`"))
            }
            _ => Ok(ANY_PARAMETERS.into()),
        };
    }
    let (mut rule, end) = (String::new(), tags.value_end);
    for (key, property) in properties {
        let is_required = required.iter().any(|it| it == key);
        if property == false && !is_required {
            continue;
        }
        check_name(key, RESERVED)?;
        let value = match ValueForm::of(property, root, format) {
            ValueForm::Any | ValueForm::Text { choices: None, .. } => "xml_text".into(),
            ValueForm::Text { choices: Some(mut choices), is_nullable } => {
                // The template shows the model earlier calls with Python's literals.
                choices.extend(["null", "None"].into_iter().filter(|_| is_nullable));
                subschemas.choice(&choices, |choice| lark.literal(&[choice, end].concat()))?
            }
            ValueForm::Json => {
                format!("{} {}", subschemas.json(property, root)?, lark.literal(end))
            }
        };
        let (open, gap) = (lark.literal(&tags.key.around(key)), lark.literal(tags.gap));
        rule += &format!("({open} {value} {gap}){} ", if is_required { "" } else { "?" });
    }
    Ok(rule)
}
