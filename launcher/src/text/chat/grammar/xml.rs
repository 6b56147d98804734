//! The parameters of a call in Qwen's XML, in the order of their schema.

use serde_json::{Map, Value};

use super::call::check_name;
use super::lark::{ANY, quoted};
use super::subschema::Subschemas;
use crate::text::grammar::{GrammarError, json_rule};
use crate::text::reply::xml_form::{ValueForm, resolve};

/// What a name cannot hold.
pub(super) const RESERVED: &str = "<>";
pub(super) const ANY_PARAMETERS: &str = r#"(ANY_PARAMETER xml_text "\n")*"#;
const END: &str = "\n</parameter>";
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

pub(super) fn shared_rules() -> String {
    let parameter = r"ANY_PARAMETER: /<parameter=[^\s<>]{1,60}>\n/";
    format!("{parameter}\nxml_text[lazy]: /{ANY}/ {}", quoted(END))
}

pub(super) fn parameters(
    root: &Value,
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
            Some(values) if ValueForm::of(values, root) != ValueForm::Any => {
                Err(refusal("additionalProperties", "needs `properties`"))
            }
            _ => Ok(ANY_PARAMETERS.into()),
        };
    }
    let mut rule = String::new();
    for (key, property) in properties {
        let is_required = required.iter().any(|it| it == key);
        if property == false && !is_required {
            continue;
        }
        check_name(key, RESERVED)?;
        let (open, value) = (format!("<parameter={key}>\n"), value(property, root, subschemas)?);
        let repeat = if is_required { "" } else { "?" };
        rule += &format!(r#"({} {value} "\n"){repeat} "#, quoted(&open));
    }
    Ok(rule)
}

/// A value, with its closing tag.
fn value(
    schema: &Value,
    root: &Value,
    subschemas: &mut Subschemas,
) -> Result<String, GrammarError> {
    Ok(match ValueForm::of(schema, root) {
        ValueForm::Any | ValueForm::Text { choices: None, .. } => "xml_text".into(),
        ValueForm::Text { choices: Some(mut choices), is_nullable } => {
            // The template shows the model earlier calls with Python's literals.
            choices.extend(["null", "None"].into_iter().filter(|_| is_nullable));
            subschemas.count_copy(choices.iter().map(|choice| choice.len() + END.len()).sum())?;
            let closed = choices.into_iter().map(|choice| quoted(&format!("{choice}{END}")));
            format!("({})", closed.collect::<Vec<_>>().join(" | "))
        }
        ValueForm::Json => {
            let rule = json_rule(&subschemas.detach(schema, root, |schema| schema)?)?;
            format!("{rule} {}", quoted(END))
        }
    })
}
