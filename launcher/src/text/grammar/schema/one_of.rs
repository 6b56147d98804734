//! A grammar can only say "any of", which is `oneOf` if no value fits two options. This proves that
//! by their types, their constants, or a required property that tells objects apart.

use serde_json::Value;

use crate::text::json_type::{TYPES, type_named, type_of};

const OBJECT: u8 = 1 << 5;
/// How many comparisons all the proofs of one schema may take.
const FUEL: usize = 2_000_000;
/// How far references and nested choices are followed.
const MAX_HOPS: usize = 8;
/// How deep in an object the property may be that tells it apart.
const MAX_LEVELS: usize = 2;

pub struct Prover<'a> {
    /// A normalised schema, in which references are resolved.
    root: &'a Value,
    fuel: usize,
}

impl<'a> Prover<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, fuel: FUEL }
    }

    pub fn are_exclusive(&mut self, options: &'a [Value]) -> bool {
        (0..options.len()).all(|index| {
            options[..index].iter().all(|other| self.are_disjoint(&options[index], other, 0))
        })
    }

    fn spend(&mut self, fuel: usize) -> bool {
        self.fuel = self.fuel.saturating_sub(fuel);
        self.fuel > 0
    }

    fn are_disjoint(&mut self, one: &'a Value, other: &'a Value, level: usize) -> bool {
        let [ones, others] = [one, other].map(|schema| self.leaves(schema, 0));
        ones.iter().all(|one| others.iter().all(|other| self.leaves_differ(one, other, level)))
    }

    /// Schemas of which every value of `schema` fits at least one.
    fn leaves(&mut self, schema: &'a Value, hops: usize) -> Vec<&'a Value> {
        if hops == MAX_HOPS || !self.spend(1) {
            return vec![schema];
        }
        let named = schema["$ref"].as_str().and_then(|name| self.root.pointer(&name[1..]));
        let options = schema["anyOf"].as_array().or(schema["oneOf"].as_array());
        match (named.or(schema["allOf"].get(0)), options) {
            _ if constants(schema).is_some() || schema.get("properties").is_some() => vec![schema],
            (Some(part), _) => self.leaves(part, hops + 1),
            (None, Some(options)) => {
                options.iter().flat_map(|option| self.leaves(option, hops + 1)).collect()
            }
            (None, None) => vec![schema],
        }
    }

    fn leaves_differ(&mut self, one: &'a Value, other: &'a Value, level: usize) -> bool {
        let [ones, others] = [one, other].map(constants);
        let count = |values: Option<&[Value]>| values.map_or(1, <[Value]>::len).max(1);
        if !self.spend(count(ones) * count(others)) {
            return false;
        }
        let shared_types = types(one) & types(other);
        if let (Some(ones), Some(others)) = (ones, others) {
            return !ones.iter().any(|one| others.iter().any(|other| may_be_equal(one, other)));
        }
        if shared_types != OBJECT || level == MAX_LEVELS {
            return shared_types == 0;
        }
        let required = [one, other].into_iter().flat_map(|it| it["required"].as_array()).flatten();
        required.filter_map(Value::as_str).any(|key| {
            self.fuel > 0 && self.are_disjoint(property(one, key), property(other, key), level + 1)
        })
    }
}

fn constants(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// JSON Schema takes 1 and 1.0 for equal, also within arrays and objects.
fn may_be_equal(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) => one.as_f64() == other.as_f64(),
        (Value::Array(_), Value::Array(_)) | (Value::Object(_), Value::Object(_)) => true,
        _ => one == other,
    }
}

/// A bit for each of [`TYPES`] that a value of the schema may have.
fn types(schema: &Value) -> u8 {
    let bit = |name: &str| {
        TYPES.iter().position(|&it| Some(it) == type_named(name)).map_or(0, |index| 1 << index)
    };
    match (constants(schema), &schema["type"]) {
        _ if *schema == false => 0,
        (Some(values), _) => values.iter().fold(0, |all, value| all | bit(type_of(value))),
        (None, Value::String(name)) => bit(name),
        (None, Value::Array(names)) => {
            names.iter().filter_map(Value::as_str).fold(0, |all, name| all | bit(name))
        }
        (None, _) => u8::MAX,
    }
}

/// A schema that an object's value for `key` must fit.
fn property<'a>(object: &'a Value, key: &str) -> &'a Value {
    let has_patterns = object.get("patternProperties").is_some();
    let additional = object.get("additionalProperties").filter(|_| !has_patterns);
    object["properties"].get(key).or(additional).unwrap_or(&Value::Bool(true))
}
