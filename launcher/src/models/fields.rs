//! Typed access to a JSON configuration, where a missing key and a null one may mean different
//! things.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::util::python_json;

// The limits lie far above any real model, and keep every byte count within 64 bits.
pub const MAX_LAYERS: usize = 1 << 10;
pub const MAX_HEADS: usize = 1 << 10;
pub const MAX_HEAD_DIM: usize = 1 << 12;
pub const MAX_EXPERTS: usize = 1 << 10;
pub const MAX_HIDDEN: usize = 1 << 17;
pub const MAX_INTERMEDIATE: usize = 1 << 20;
pub const MAX_VOCAB: usize = 1 << 22;
pub const MAX_POSITIONS: usize = 1 << 24;

/// A setting that no rank could run with the same bits as transformers.
#[derive(Debug, thiserror::Error)]
#[error("{what} is not supported: {why}")]
pub struct Unsupported {
    what: String,
    why: String,
}

impl Unsupported {
    pub(super) fn new(what: impl Into<String>, why: impl Into<String>) -> Self {
        Self { what: what.into(), why: why.into() }
    }

    /// Adds the name of the object that holds the key.
    pub(super) fn within(self, key: &str) -> Self {
        Self { what: format!("{} in `{key}`", self.what), ..self }
    }
}

/// A JSON object. Readers that take a default use it only for an absent key, and reject a null; the
/// `optional_` ones treat the two alike.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub fn has(self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// The key's value, unless it is absent or null.
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// A copy in which absent keys have the values that the object `defaults` gives them.
    pub fn with_defaults(self, defaults: Value) -> Map<String, Value> {
        let Value::Object(mut filled) = defaults else { return self.0.clone() };
        filled.extend(self.0.clone());
        filled
    }

    /// An error that quotes the key and the start of its value.
    pub fn unsupported(self, key: &str, why: impl Into<String>) -> Unsupported {
        let Some(value) = self.0.get(key) else {
            return Unsupported::new(format!("omitting `{key}`"), why);
        };
        let mut shown = python_json::to_python_string(value);
        if let Some((cut, _)) = shown.char_indices().nth(60) {
            shown.replace_range(cut.., "…");
        }
        Unsupported::new(format!("`{key}` = {shown}"), why)
    }

    fn read<T>(
        self,
        key: &str,
        default: Option<T>,
        convert: impl FnOnce(&'a Value) -> Option<T>,
        expected: &str,
    ) -> Result<T, Unsupported> {
        let value = self.0.get(key).map_or(default, convert);
        value.ok_or_else(|| self.unsupported(key, format!("it must be {expected}")))
    }

    pub fn size(self, key: &str, default: usize, limit: usize) -> Result<usize, Unsupported> {
        let size = self.0.get(key).map_or(Some(default as u64), Value::as_u64);
        let size = size.filter(|size| (1..=limit as u64).contains(size));
        size.map(|size| size as usize).ok_or_else(|| {
            self.unsupported(key, format!("it must be a whole number from 1 to {limit}"))
        })
    }

    pub fn optional_size(self, key: &str, limit: usize) -> Result<Option<usize>, Unsupported> {
        self.get(key).map(|_| self.size(key, 0, limit)).transpose()
    }

    /// A size with one meaning when absent, and another when null.
    pub fn nullable_size(
        self,
        key: &str,
        default: usize,
        limit: usize,
    ) -> Result<Option<usize>, Unsupported> {
        if self.has(key) { self.optional_size(key, limit) } else { Ok(Some(default)) }
    }

    pub fn integer(self, key: &str, default: i64) -> Result<i64, Unsupported> {
        self.read(key, Some(default), Value::as_i64, "a whole number")
    }

    /// A number above zero, which is required if it has no default.
    pub fn positive(self, key: &str, default: Option<f64>) -> Result<f64, Unsupported> {
        let convert = |value: &Value| value.as_f64().filter(|&number| number > 0.0);
        self.read(key, default, convert, "a number above 0")
    }

    pub fn optional_positive(self, key: &str) -> Result<Option<f64>, Unsupported> {
        self.get(key).map(|_| self.positive(key, None)).transpose()
    }

    pub fn flag(self, key: &str, default: bool) -> Result<bool, Unsupported> {
        self.read(key, Some(default), Value::as_bool, "true or false")
    }

    pub fn text(self, key: &str, default: Option<&'a str>) -> Result<&'a str, Unsupported> {
        self.read(key, default, Value::as_str, "a string")
    }

    pub fn optional_text(self, key: &str) -> Result<Option<&'a str>, Unsupported> {
        self.get(key).map(|_| self.text(key, None)).transpose()
    }

    pub fn optional_object(self, key: &str) -> Result<Option<Fields<'a>>, Unsupported> {
        let read = |_| self.read(key, None, Value::as_object, "an object").map(Fields);
        self.get(key).map(read).transpose()
    }

    /// `items` describes the elements, for the error message.
    pub fn list<T: DeserializeOwned>(
        self,
        key: &str,
        items: &str,
    ) -> Result<Option<Vec<T>>, Unsupported> {
        let expected = format!("a list of {items}");
        let read =
            |_| self.read(key, None, |value| serde_json::from_value(value.clone()).ok(), &expected);
        self.get(key).map(read).transpose()
    }

    /// Fails if the configuration asks for another attention implementation.
    pub fn require_attention(self, implementation: &str) -> Result<(), Unsupported> {
        for key in ["attn_implementation", "_attn_implementation"] {
            if self.optional_text(key)?.is_some_and(|name| name != implementation) {
                return Err(self.unsupported(key, format!("attention is always {implementation}")));
            }
        }
        Ok(())
    }

    /// Fails on the first of these keys that has a value.
    pub fn forbid(self, keys: &[&str], why: &str) -> Result<(), Unsupported> {
        let set = keys.iter().find(|key| self.get(key).is_some());
        set.map_or(Ok(()), |key| Err(self.unsupported(key, why)))
    }
}
