//! What each keyword of a schema becomes.

use serde_json::{Map, Value, json};

use super::normalize::{Result, Walk, within};
use super::numbers::{bound, count, is_inexact};
use super::size::ExpandedSize;
use super::strings::FORMATS;
use crate::text::json_type::type_named;

const MAX_PROPERTIES: usize = 500;

type Keywords = Map<String, Value>;

impl Walk<'_> {
    /// The keywords keep their order, which decides that of the answer's properties.
    pub(super) fn keywords(&mut self, all: &Keywords) -> Result<(Keywords, ExpandedSize)> {
        let (mut kept, mut own, mut combined) = (Keywords::new(), ExpandedSize::ONE, Vec::new());
        // Drafts before 2020 write a tuple as an array of `items`.
        let is_old_tuple = all.get("items").is_some_and(Value::is_array);
        for (keyword, value) in all {
            self.count_copy(keyword.len())?;
            let name = match keyword.as_str() {
                "items" if is_old_tuple => "prefixItems",
                "additionalItems" if is_old_tuple => "items",
                name => name,
            };
            let (value, children) = match name {
                "items" | "additionalProperties" => {
                    self.child(&[keyword], value).map(|(child, size)| (child, vec![size]))?
                }
                "prefixItems" => {
                    self.children(keyword, value).map(|(items, sizes)| (items.into(), sizes))?
                }
                "properties" | "patternProperties" => self.properties(name, value)?,
                "$ref" | "allOf" | "anyOf" | "oneOf" | "enum" | "const" => {
                    let (value, size) = self.combination(all, name, value)?;
                    combined.push(size);
                    (value, Vec::new())
                }
                _ => match self.assertion(all, name, value)? {
                    Some(value) => {
                        let bytes = value.to_string().len();
                        self.count_copy(bytes)?;
                        own = own.with_text(bytes);
                        (value, Vec::new())
                    }
                    None => continue,
                },
            };
            own = children.into_iter().fold(own, ExpandedSize::with_child);
            kept.insert(name.into(), value);
        }
        if all.contains_key("minProperties") || all.contains_key("maxProperties") {
            // Each property may be the one that is present.
            let listed = all.get("properties").and_then(Value::as_object).map_or(0, Map::len);
            own = own.all_of(ExpandedSize::any_of(vec![ExpandedSize::ONE; listed]));
        }
        if let Some(names) = all.get("propertyNames") {
            own = own.all_of(self.property_names(names, &mut kept)?);
        }
        Ok((kept, combined.into_iter().fold(own, ExpandedSize::all_of)))
    }

    fn properties(&mut self, keyword: &str, all: &Value) -> Result<(Value, Vec<ExpandedSize>)> {
        let all = all.as_object().ok_or_else(|| self.refuse(keyword, "must be an object"))?;
        within(all.len(), MAX_PROPERTIES, "properties in one object")?;
        let (mut kept, mut sizes) = (Keywords::new(), Vec::new());
        for (name, schema) in all {
            let (schema, size) = self.child(&[keyword, name], schema)?;
            let is_pattern = keyword == "patternProperties";
            let name = if is_pattern { self.pattern(keyword, Some(name))? } else { name.clone() };
            self.count_copy(name.len())?;
            sizes.push(size.with_text(name.len()));
            kept.insert(name, schema);
        }
        Ok((kept.into(), sizes))
    }

    /// A keyword that gives further schemas or constants for the same value.
    fn combination(
        &mut self,
        all: &Keywords,
        keyword: &str,
        value: &Value,
    ) -> Result<(Value, ExpandedSize)> {
        if keyword == "$ref" {
            return self.reference(value);
        }
        if ["enum", "const"].contains(&keyword) {
            self.count_copy(value.to_string().len())?;
            let unusable =
                || self.refuse(keyword, "has an integer beyond 2^53, or too many properties");
            let size = match value.as_array().filter(|_| keyword == "enum") {
                Some(values) => {
                    let sizes: Option<Vec<_>> = values.iter().map(size_of_constant).collect();
                    sizes.map(ExpandedSize::any_of)
                }
                None => size_of_constant(value),
            };
            return Ok((value.clone(), size.ok_or_else(unusable)?));
        }
        let (mut options, sizes) = self.children(keyword, value)?;
        if keyword == "oneOf" {
            let tag = all.get("discriminator").and_then(|it| it["propertyName"].as_str());
            self.add_choice(&mut options, tag)?;
        }
        let size = match keyword {
            "allOf" => sizes.into_iter().fold(ExpandedSize::ONE, ExpandedSize::all_of),
            _ => ExpandedSize::any_of(sizes),
        };
        Ok((options.into(), size))
    }

    /// A keyword without subschemas. `None` if it says nothing of which values fit.
    fn assertion(&mut self, all: &Keywords, keyword: &str, value: &Value) -> Result<Option<Value>> {
        let required = all.get("required").and_then(Value::as_array).map_or(0, Vec::len);
        let is_closed = all.get("additionalProperties") == Some(&json!(false))
            && !all.contains_key("patternProperties");
        Ok(Some(match keyword {
            "minProperties" if !is_closed && count(value) > Some(required as u64 + 1) => {
                return Err(self.refuse(keyword, "cannot be enforced, since free keys may repeat"));
            }
            "required" if !value.is_array() => return Err(self.refuse(keyword, "must be an array")),
            "required" => {
                within(required, MAX_PROPERTIES, "properties in one object")?;
                value.clone()
            }
            "type" if !names_types(value) => {
                let problem = "must be null, boolean, integer, number, string, array or object";
                return Err(self.refuse(keyword, problem));
            }
            "type" | "multipleOf" => value.clone(),
            "minItems" | "maxItems" | "minLength" | "maxLength" | "minProperties"
            | "maxProperties" => {
                let problem = "must be a whole number, and not negative";
                count(value).ok_or_else(|| self.refuse(keyword, problem))?.into()
            }
            "minimum" | "exclusiveMinimum" | "maximum" | "exclusiveMaximum" => {
                bound(keyword, value).map_err(|problem| self.refuse(keyword, problem))?
            }
            "pattern" => self.pattern(keyword, value.as_str())?.into(),
            // zod gives a format's own pattern with it, and both together can be too much work.
            "format" if FORMATS.iter().any(|it| value == it) && !all.contains_key("pattern") => {
                value.clone()
            }
            "uniqueItems" if *value == false => return Ok(None),
            "if"
            | "then"
            | "else"
            | "not"
            | "contains"
            | "minContains"
            | "maxContains"
            | "uniqueItems"
            | "dependencies"
            | "dependentRequired"
            | "dependentSchemas"
            | "unevaluatedItems"
            | "unevaluatedProperties"
            | "$dynamicRef"
            | "$recursiveRef" => {
                return Err(self.refuse(keyword, "is not supported"));
            }
            _ => return Ok(None),
        }))
    }

    /// Rewrites the `propertyNames` of a map, as pydantic and zod write it, into its properties.
    /// Returns a choice for each of those.
    fn property_names(&mut self, names: &Value, kept: &mut Keywords) -> Result<ExpandedSize> {
        let (names, _) = self.child(&["propertyNames"], names)?;
        let names = self.resolved(&names).clone();
        self.count_copy(names.to_string().len())?;
        let rules = names.as_object().into_iter().flatten();
        let rules =
            Vec::from_iter(rules.filter(|&(key, value)| key != "type" || value != "string"));
        let is_map = !kept.contains_key("properties") && !kept.contains_key("patternProperties");
        let is_length =
            |(rule, value): &(&String, &Value)| rule.ends_with("Length") && value.is_u64();
        let [least, most] = ["minLength", "maxLength"].map(|rule| names[rule].as_u64());
        let most = most.map(|most| most.to_string()).unwrap_or_default();
        let lengths = format!("^(?s:.){{{},{most}}}$", least.unwrap_or(0));
        let (keyword, keys) = match rules[..] {
            [] if names.is_object() || names == true => return Ok(ExpandedSize::ONE),
            [(rule, Value::Array(keys))] if is_map && rule == "enum" => {
                ("properties", keys.iter().filter_map(Value::as_str).collect())
            }
            [(rule, Value::String(pattern))] if is_map && rule == "pattern" => {
                ("patternProperties", vec![pattern.as_str()])
            }
            [_, ..] if is_map && rules.iter().all(is_length) => {
                ("patternProperties", vec![&*lengths])
            }
            _ => {
                let problem =
                    "is supported only as an enum, a pattern or a length for a map's keys";
                return Err(self.refuse("propertyNames", problem));
            }
        };
        within(keys.len(), MAX_PROPERTIES, "properties in one object")?;
        self.count_subschemas(keys.len())?;
        if keyword == "patternProperties" {
            self.pattern("propertyNames", keys.first().copied())?;
        }
        let values = self.define(kept.get("additionalProperties").cloned().unwrap_or(json!(true)));
        kept.insert(keyword.into(), keys.iter().map(|&key| (key, values.clone())).collect());
        kept.insert("additionalProperties".into(), json!(false));
        Ok(ExpandedSize::any_of(keys.iter().map(|key| ExpandedSize::ONE.with_text(key.len()))))
    }
}

fn names_types(value: &Value) -> bool {
    let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    names.iter().all(|name| name.as_str().and_then(type_named).is_some())
}

/// `None` if it holds a number that llguidance would round, or an object that is too large.
fn size_of_constant(value: &Value) -> Option<ExpandedSize> {
    let items = value.as_array().into_iter().flatten();
    let mut parts = items.chain(value.as_object().into_iter().flat_map(Map::values));
    let is_too_wide = value.as_object().is_some_and(|it| it.len() > MAX_PROPERTIES);
    let keys = value.as_object().into_iter().flat_map(Map::keys).map(String::as_str);
    let own = ExpandedSize::ONE.with_text(keys.chain(value.as_str()).map(str::len).sum());
    let own = (!is_inexact(value) && !is_too_wide).then_some(own)?;
    parts.try_fold(own, |size, part| Some(size.with_child(size_of_constant(part)?)))
}
