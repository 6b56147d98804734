//! The JSON of a task, and the schema's types.
//!
//! The stock schema also takes other spellings, such as `"5"` for 5. Whatever might be one is
//! refused as unsupported, since calling it invalid could be a wrong vote.

use serde_json::Value;

use super::TaskError;
use crate::prompt::JsonObject;

pub fn parse_json(json: &str) -> Result<Value, TaskError> {
    if has_unusual_number(json) {
        return Err(TaskError::unsupported(
            "a number that is NaN, infinite, -0 or wider than 64 bits",
        ));
    }
    // serde's syntax errors give a position and never quote the text.
    serde_json::from_str(json).map_err(|error| {
        if error.to_string().starts_with("recursion limit") {
            TaskError::unsupported("JSON nested 128 levels deep")
        } else {
            TaskError::invalid(format_args!("the task is not valid JSON: {error}"))
        }
    })
}

/// Finds numbers that Python reads and serde refuses or turns into other numbers.
fn has_unusual_number(json: &str) -> bool {
    let (mut in_string, mut escaped) = (false, false);
    let ends_word = |c: char| {
        let was_in_string = in_string;
        in_string ^= c == '"' && !escaped;
        escaped = in_string && c == '\\' && !escaped;
        was_in_string || !(c.is_ascii_alphanumeric() || matches!(c, '-' | '+' | '.'))
    };
    json.split(ends_word).filter(|word| !word.is_empty()).any(|word| {
        let digits = word.strip_prefix('-').unwrap_or(word);
        if !digits.starts_with(|c: char| c.is_ascii_digit()) {
            matches!(word, "NaN" | "Infinity" | "-Infinity")
        } else if digits.bytes().all(|byte| byte.is_ascii_digit()) {
            word == "-0" || (word.parse::<i64>().is_err() && word.parse::<u64>().is_err())
        } else {
            word.parse().is_ok_and(f64::is_infinite)
        }
    })
}

/// A value with its place in the task, which is all that an error says about it.
pub struct Field {
    place: String,
    pub value: Value,
}

/// An object whose known keys are taken one by one.
pub struct Fields {
    prefix: String,
    rest: JsonObject,
}

impl Fields {
    pub fn of_task(value: Value) -> Result<Self, TaskError> {
        let rest = Field { place: "the task".into(), value }.object()?;
        Ok(Self { prefix: String::new(), rest })
    }

    pub fn take(&mut self, key: &str) -> Option<Field> {
        let value = self.rest.swap_remove(key)?;
        Some(Field { place: format!("{}{key}", self.prefix), value })
    }

    pub fn required(&mut self, key: &str) -> Result<Field, TaskError> {
        self.take(key)
            .ok_or_else(|| TaskError::invalid(format_args!("{}{key} is missing", self.prefix)))
    }

    /// A key that may be absent. `read` sees a null like any other value.
    pub fn optional<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(Field) -> Result<T, TaskError>,
    ) -> Result<Option<T>, TaskError> {
        self.take(key).map(read).transpose()
    }

    /// A key that may be absent or null.
    pub fn nullable<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(Field) -> Result<T, TaskError>,
    ) -> Result<Option<T>, TaskError> {
        Ok(self.optional(key, |field| field.or_null(read))?.flatten())
    }
}

impl Field {
    pub fn expected(&self, what: &str) -> TaskError {
        TaskError::invalid(format_args!("{} must be {what}", self.place))
    }

    fn not_plain(&self, what: &str) -> TaskError {
        match self.value {
            Value::Null | Value::Array(_) | Value::Object(_) => self.expected(what),
            _ => TaskError::unsupported(format_args!(
                "{} written as anything but {what}",
                self.place
            )),
        }
    }

    pub fn integer(self) -> Result<i128, TaskError> {
        if self.value.as_f64().is_some_and(|number| number.fract() != 0.0) {
            return Err(self.expected("an integer"));
        }
        let integer = self.value.as_number().and_then(|number| number.as_i128());
        integer.ok_or_else(|| self.not_plain("an integer"))
    }

    pub fn float(self) -> Result<f64, TaskError> {
        self.value.as_f64().ok_or_else(|| self.not_plain("a number"))
    }

    pub fn boolean(self) -> Result<bool, TaskError> {
        self.value.as_bool().ok_or_else(|| self.not_plain("true or false"))
    }

    pub fn string(self) -> Result<String, TaskError> {
        match self.value {
            Value::String(text) => Ok(text),
            _ => Err(self.expected("a string")),
        }
    }

    pub fn non_empty_string(self) -> Result<String, TaskError> {
        if self.value == "" {
            Err(self.expected("a string that is not empty"))
        } else {
            self.string()
        }
    }

    pub fn one_of(self, names: &[&'static str]) -> Result<&'static str, TaskError> {
        let name = names.iter().copied().find(|name| self.value == *name);
        name.ok_or_else(|| self.expected(&format!("one of {}", names.join(", "))))
    }

    pub fn object(self) -> Result<JsonObject, TaskError> {
        match self.value {
            Value::Object(object) => Ok(object),
            _ => Err(self.expected("an object")),
        }
    }

    pub fn fields(self) -> Result<Fields, TaskError> {
        Ok(Fields { prefix: format!("{}.", self.place), rest: self.object()? })
    }

    pub fn list<T>(
        self,
        read: impl Fn(Field) -> Result<T, TaskError>,
    ) -> Result<Vec<T>, TaskError> {
        let Value::Array(items) = self.value else { return Err(self.expected("a list")) };
        let item =
            |(index, value)| read(Field { place: format!("{}[{index}]", self.place), value });
        items.into_iter().enumerate().map(item).collect()
    }

    pub fn or_null<T>(
        self,
        read: impl FnOnce(Field) -> Result<T, TaskError>,
    ) -> Result<Option<T>, TaskError> {
        if self.value.is_null() { Ok(None) } else { read(self).map(Some) }
    }
}
