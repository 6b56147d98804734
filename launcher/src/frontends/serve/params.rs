//! Reads a request's parameters by name. Whatever is not read is refused, or else logged.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::text::prompt::JsonObject;
use crate::util::surrogates;
use crate::web::http::{ApiError, RequestLog};

const MAX_NAME_CHARS: usize = 64;
const MAX_LOGGED_NAMES: usize = 8;

/// A JSON object. A key that is null counts as absent.
pub struct Params {
    /// Such as `messages[2].`, or nothing at the top.
    prefix: String,
    values: JsonObject,
    ignores_unknown: bool,
}

impl Params {
    pub fn of_body(body: &str) -> Result<Self, ApiError> {
        let values = serde_json::from_str(&surrogates::replace_lone(body)).map_err(|error| {
            let why = format!("the body is not a JSON object: {error}");
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", why)
        })?;
        Ok(Self { prefix: String::new(), values, ignores_unknown: false })
    }

    pub fn of(path: &str, value: Value) -> Result<Self, ApiError> {
        match value {
            Value::Object(values) => {
                Ok(Self { prefix: format!("{path}."), values, ignores_unknown: false })
            }
            _ => Err(ApiError::invalid(path, "must be an object")),
        }
    }

    /// Accepts keys that are not read, here and in the objects within. Coding agents add keys with
    /// most releases, and their users cannot take them out.
    pub fn ignore_unknown(&mut self) {
        self.ignores_unknown = true;
    }

    fn inner(&self, path: &str, value: Value) -> Result<Self, ApiError> {
        Ok(Self { ignores_unknown: self.ignores_unknown, ..Self::of(path, value)? })
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn invalid(&self, name: &str, complaint: impl Display) -> ApiError {
        ApiError::invalid(&self.path(name), complaint)
    }

    pub fn unsupported(&self, name: &str, complaint: impl Display) -> ApiError {
        ApiError::unsupported(&self.path(name), complaint)
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.values.swap_remove(name).filter(|value| !value.is_null())
    }

    /// Looks at a parameter without reading it.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.values.get(name).filter(|value| !value.is_null())
    }

    pub fn is_list(&self, name: &str) -> bool {
        self.peek(name).is_some_and(Value::is_array)
    }

    /// `kind` says what a `T` is in JSON.
    pub fn optional<T: DeserializeOwned>(
        &mut self,
        name: &str,
        kind: impl Display,
    ) -> Result<Option<T>, ApiError> {
        let read = self.value(name).map(serde_json::from_value).transpose();
        read.map_err(|_| self.invalid(name, format_args!("must be {kind}")))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str, kind: &str) -> Result<T, ApiError> {
        self.optional(name, kind)?.ok_or_else(|| self.invalid(name, "is required"))
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>, ApiError> {
        self.optional(name, "true or false")
    }

    pub fn number(
        &mut self,
        name: &str,
        range: RangeInclusive<f64>,
    ) -> Result<Option<f64>, ApiError> {
        let kind = format!("a number from {} to {}", range.start(), range.end());
        match self.optional(name, &kind)? {
            Some(number) if !range.contains(&number) => {
                Err(self.invalid(name, format!("must be {kind}")))
            }
            number => Ok(number),
        }
    }

    /// JSON does not tell 1.0 from 1, so neither does this.
    pub fn integer(
        &mut self,
        name: &str,
        range: RangeInclusive<i128>,
    ) -> Result<Option<i128>, ApiError> {
        let Some(value) = self.value(name) else { return Ok(None) };
        let rounded = || value.as_f64().filter(|it| it.fract() == 0.0).map(|it| it as i128);
        let whole = value.as_number().and_then(|number| number.as_i128()).or_else(rounded);
        let rule = || format!("must be a whole number from {} to {}", range.start(), range.end());
        whole.filter(|it| range.contains(it)).map(Some).ok_or_else(|| self.invalid(name, rule()))
    }

    pub fn count(
        &mut self,
        name: &str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>, ApiError> {
        let count = self.integer(name, *range.start() as i128..=*range.end() as i128)?;
        Ok(count.map(|count| count as usize))
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>, ApiError> {
        self.value(name).map(|value| self.inner(&self.path(name), value)).transpose()
    }

    pub fn required_object(&mut self, name: &str) -> Result<Self, ApiError> {
        self.object(name)?.ok_or_else(|| self.invalid(name, "is required"))
    }

    /// Reads each object of a list.
    pub fn each<T>(
        &mut self,
        name: &str,
        mut read: impl FnMut(&mut Self) -> Result<T, ApiError>,
    ) -> Result<Vec<T>, ApiError> {
        let items: Vec<Value> = self.optional(name, "a list")?.unwrap_or_default();
        let read = |(index, item)| {
            let mut item = self.inner(&format!("{}[{index}]", self.path(name)), item)?;
            let value = read(&mut item)?;
            item.finish().map(|()| value)
        };
        items.into_iter().enumerate().map(read).collect()
    }

    /// Accepts a parameter that we do not support only with its `neutral` value, which has no
    /// effect.
    pub fn only(&mut self, name: &str, neutral: Value) -> Result<(), ApiError> {
        let is_neutral = |value: &Value| {
            *value == neutral || value.as_f64().is_some_and(|it| Some(it) == neutral.as_f64())
        };
        match self.value(name) {
            Some(value) if !is_neutral(&value) => {
                Err(self.unsupported(name, format!("is supported only as {neutral}")))
            }
            _ => Ok(()),
        }
    }

    /// Accepts and ignores labels that do not affect the response.
    pub fn skip(&mut self, names: &[&str]) {
        names.iter().for_each(|name| drop(self.value(name)));
    }

    /// Refuses any parameter that has not been read.
    pub fn finish(self) -> Result<(), ApiError> {
        match self.unread().next().filter(|_| !self.ignores_unknown) {
            Some(name) => Err(self.unsupported(&name, "is not supported")),
            None => Ok(()),
        }
    }

    /// The same, but the log names those that are ignored.
    pub fn finish_and_log(self, log: &RequestLog) -> Result<(), ApiError> {
        let ignored: Vec<_> = self.unread().take(MAX_LOGGED_NAMES).collect();
        self.finish()?;
        if !ignored.is_empty() {
            log.add(format_args!("ignoring {ignored:?}"));
        }
        Ok(())
    }

    fn unread(&self) -> impl Iterator<Item = String> {
        let unread = self.values.iter().filter(|(_, value)| !value.is_null());
        unread.map(|(name, _)| name.chars().take(MAX_NAME_CHARS).collect())
    }
}
