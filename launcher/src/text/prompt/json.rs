//! A JSON value as Python holds it, which is what a task hands to a chat template.

use std::collections::HashMap;

use serde::ser::{Error, Serialize, Serializer};
use serde_json::Value;

/// A JSON value that, unlike serde's, can hold NaN, the infinities and wide integers.
#[derive(Clone, Debug, PartialEq)]
pub enum Json {
    Null,
    Bool(bool),
    Integer(i128),
    /// An integer past 128 bits, whose digits nothing here needs.
    Huge {
        negative: bool,
    },
    Float(f64),
    String(String),
    List(Vec<Json>),
    Object(Entries),
}

/// An object's keys and values in their written order.
pub type Entries = Vec<(String, Json)>;

impl Json {
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    /// An object's last value for `key`.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Self::Object(entries) = self else { return None };
        entries.iter().rfind(|(name, _)| name == key).map(|(_, value)| value)
    }

    pub fn holds_huge_integer(&self) -> bool {
        match self {
            Self::Huge { .. } => true,
            Self::List(items) => items.iter().any(Self::holds_huge_integer),
            Self::Object(entries) => entries.iter().any(|(_, value)| value.holds_huge_integer()),
            _ => false,
        }
    }

    /// As in a Python dict, a repeated key keeps its first position and its last value.
    pub fn without_repeated_keys(self) -> Self {
        match self {
            Self::List(items) => {
                Self::List(items.into_iter().map(Self::without_repeated_keys).collect())
            }
            Self::Object(entries) => {
                let (mut indices, mut kept) = (HashMap::new(), Entries::new());
                for (key, value) in entries {
                    let value = value.without_repeated_keys();
                    let index = *indices.entry(key.clone()).or_insert(kept.len());
                    match kept.get_mut(index) {
                        Some(earlier) => earlier.1 = value,
                        None => kept.push((key, value)),
                    }
                }
                Self::Object(kept)
            }
            scalar => scalar,
        }
    }

    pub fn objects(objects: &[Entries]) -> Self {
        Self::List(objects.iter().cloned().map(Self::Object).collect())
    }
}

impl From<Value> for Json {
    fn from(value: Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(flag) => Self::Bool(flag),
            Value::Number(number) => match number.as_i128() {
                Some(integer) => Self::Integer(integer),
                None => number.as_f64().map_or(Self::Null, Self::Float),
            },
            Value::String(text) => Self::String(text),
            Value::Array(items) => Self::List(items.into_iter().map(Self::from).collect()),
            Value::Object(object) => {
                Self::Object(object.into_iter().map(|(key, value)| (key, value.into())).collect())
            }
        }
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => to.serialize_unit(),
            Self::Bool(flag) => to.serialize_bool(*flag),
            Self::Integer(wide) => match i64::try_from(*wide) {
                Ok(narrow) => to.serialize_i64(narrow),
                Err(_) => to.serialize_i128(*wide),
            },
            Self::Huge { .. } => Err(S::Error::custom("an integer is wider than 128 bits")),
            Self::Float(float) => to.serialize_f64(*float),
            Self::String(text) => to.serialize_str(text),
            Self::List(items) => to.collect_seq(items),
            Self::Object(entries) => {
                to.collect_map(entries.iter().map(|(key, value)| (key, value)))
            }
        }
    }
}
