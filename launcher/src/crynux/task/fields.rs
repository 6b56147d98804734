//! Reads a task's fields by type, and names a wrong one by its path.

use std::mem;

use super::{TaskError, coerce};
use crate::text::prompt::{Entries, Json};

/// pydantic searches an object of up to this many entries, and indexes a larger one.
const MAX_SEARCHED_ENTRIES: usize = 16;

/// A value with its path in the task, which is all that an error says about it.
pub struct Field {
    path: String,
    pub value: Json,
}

/// An object whose known keys are taken one by one.
pub struct Fields {
    prefix: String,
    entries: Entries,
    last_found: usize,
    /// Indices of the entries that have been read.
    taken: Vec<usize>,
}

impl Fields {
    pub fn of_task(value: Json) -> Result<Self, TaskError> {
        Ok(Self { prefix: String::new(), ..Field { path: "the task".into(), value }.fields()? })
    }

    pub fn has_only(&self, keys: [&str; 2]) -> bool {
        self.entries.iter().all(|(key, _)| keys.contains(&key.as_str()))
    }

    /// The last value of `key`, which stays unread.
    pub fn peek(&self, key: &str) -> Option<&Json> {
        self.entries.iter().rfind(|(name, _)| name == key).map(|(_, value)| value)
    }

    /// The paths of the keys that have not been read.
    pub fn unread(&self) -> impl Iterator<Item = String> {
        let left = self.entries.iter().enumerate().filter(|(at, _)| !self.taken.contains(at));
        left.map(|(_, (key, _))| {
            let is_repeat = self.taken.iter().any(|&at| self.entries[at].0 == *key);
            format!("{}{}{key}", if is_repeat { "a repeated " } else { "" }, self.prefix)
        })
    }

    /// Which copy of a repeated key counts depends on the lookups before it, as pydantic's search
    /// wraps around from its last match. So keys must be asked for in the stock schema's order.
    pub fn find(&mut self, key: &str) -> Option<&mut Json> {
        let count = self.entries.len();
        let is_key = |&at: &usize| self.entries[at].0 == key;
        self.last_found = if count > MAX_SEARCHED_ENTRIES {
            (0..count).rfind(is_key)?
        } else {
            (1..=count).map(|step| (self.last_found + step) % count).find(is_key)?
        };
        Some(&mut self.entries[self.last_found].1)
    }

    fn take(&mut self, key: &str) -> Option<Field> {
        let value = mem::replace(self.find(key)?, Json::Null);
        self.taken.push(self.last_found);
        Some(Field { path: format!("{}{key}", self.prefix), value })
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
        TaskError::invalid(format_args!("{} must be {what}", self.path))
    }

    pub fn integer(self) -> Result<i128, TaskError> {
        coerce::integer(&self.value).ok_or_else(|| self.expected("an integer"))
    }

    pub fn float(self) -> Result<f64, TaskError> {
        coerce::float(&self.value).ok_or_else(|| self.expected("a number"))
    }

    pub fn boolean(self) -> Result<bool, TaskError> {
        coerce::boolean(&self.value).ok_or_else(|| self.expected("true or false"))
    }

    pub fn string(self) -> Result<String, TaskError> {
        match self.value {
            Json::String(text) => Ok(text),
            _ => Err(self.expected("a string")),
        }
    }

    pub fn non_empty_string(self) -> Result<String, TaskError> {
        if self.value.as_str() == Some("") {
            Err(self.expected("a string that is not empty"))
        } else {
            self.string()
        }
    }

    pub fn one_of(self, names: &[&'static str]) -> Result<&'static str, TaskError> {
        let name = names.iter().copied().find(|name| self.value.as_str() == Some(name));
        name.ok_or_else(|| self.expected(&format!("one of {}", names.join(", "))))
    }

    /// Reads an object with any keys.
    pub fn object(mut self) -> Result<Entries, TaskError> {
        self.value = self.value.without_repeated_keys();
        Ok(self.fields()?.entries)
    }

    pub fn fields(self) -> Result<Fields, TaskError> {
        let Json::Object(entries) = self.value else { return Err(self.expected("an object")) };
        Ok(Fields { prefix: format!("{}.", self.path), entries, last_found: 0, taken: Vec::new() })
    }

    pub fn list<T>(
        self,
        mut read: impl FnMut(Field) -> Result<T, TaskError>,
    ) -> Result<Vec<T>, TaskError> {
        let Json::List(items) = self.value else { return Err(self.expected("a list")) };
        let item = |(index, value)| read(Field { path: format!("{}[{index}]", self.path), value });
        items.into_iter().enumerate().map(item).collect()
    }

    pub fn or_null<T>(
        self,
        read: impl FnOnce(Field) -> Result<T, TaskError>,
    ) -> Result<Option<T>, TaskError> {
        if self.value == Json::Null { Ok(None) } else { read(self).map(Some) }
    }
}
