//! Reads a task's fields by type, and names a wrong one by its path.

use std::collections::HashSet;
use std::mem;

use super::{TaskError, coerce};
use crate::crynux::release::Schema;
use crate::text::prompt::{Entries, Json};

/// pydantic searches an object of up to this many entries, and indexes a larger one.
const MAX_SEARCHED_ENTRIES: usize = 16;
/// An unknown key can be as long as its task.
const MAX_SHOWN_CHARS: usize = 100;

/// A value with its path in the task, which is all that an error says about it.
pub struct Field {
    path: String,
    schema: Schema,
    pub value: Json,
}

/// An object whose known keys are taken one by one.
pub struct Fields {
    prefix: String,
    schema: Schema,
    entries: Entries,
    last_found: usize,
    /// Indices of the entries that have been read.
    taken: Vec<usize>,
}

impl Fields {
    pub fn of_task(value: Json, schema: Schema) -> Result<Self, TaskError> {
        let task = Field { path: "the task".into(), schema, value };
        Ok(Self { prefix: String::new(), ..task.fields()? })
    }

    pub fn has_only(&self, keys: [&str; 2]) -> bool {
        self.entries.iter().all(|(key, _)| keys.contains(&key.as_str()))
    }

    /// The paths of the keys that have not been read.
    pub fn unread(&self) -> impl Iterator<Item = String> {
        let left = self.entries.iter().enumerate().filter(|(at, _)| !self.taken.contains(at));
        left.map(|(_, (key, _))| {
            let is_repeat = self.taken.iter().any(|&at| self.entries[at].0 == *key);
            format!("{}{}{key}", if is_repeat { "a repeated " } else { "" }, self.prefix)
        })
    }

    /// Treats the keys that have not been read as the schema does.
    pub fn finish(self, ignored: &mut dyn FnMut(String)) -> Result<(), TaskError> {
        if self.schema == Schema::Strict {
            return self.refuse_unread();
        }
        self.unread().for_each(ignored);
        Ok(())
    }

    pub fn refuse_unread(self) -> Result<(), TaskError> {
        let Some(path) = self.unread().next() else { return Ok(()) };
        let path: String = path.escape_debug().take(MAX_SHOWN_CHARS).collect();
        let error = TaskError::invalid(format_args!("{path} is not a key of this version's tasks"));
        Err(error.summarised("the task has an unknown key"))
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
        Some(Field { path: format!("{}{key}", self.prefix), schema: self.schema, value })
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

    /// The strict schema runs on either of two versions of pydantic. Where they disagree, neither a
    /// result nor a refusal is sure to be stock's.
    fn check_agreed(&self, is_disputed: fn(&Json) -> bool, what: &str) -> Result<(), TaskError> {
        if self.schema == Schema::Strict && is_disputed(&self.value) {
            let (path, why) = (&self.path, "which versions of pydantic read differently");
            return Err(TaskError::unsupported(format_args!("{what} in {path}, {why},")));
        }
        Ok(())
    }

    pub fn integer(self) -> Result<i128, TaskError> {
        self.check_agreed(coerce::is_disputed_integer, "a zero or an underscore after a minus")?;
        coerce::integer(&self.value).ok_or_else(|| self.expected("an integer"))
    }

    pub fn float(self) -> Result<f64, TaskError> {
        self.check_agreed(coerce::is_disputed_float, "an integer of over 18 digits")?;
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
        self.check_agreed(repeats_a_key, "a repeated key")?;
        let Json::Object(entries) = self.value else { return Err(self.expected("an object")) };
        let (prefix, schema) = (format!("{}.", self.path), self.schema);
        Ok(Fields { prefix, schema, entries, last_found: 0, taken: Vec::new() })
    }

    pub fn list<T>(
        self,
        mut read: impl FnMut(Field) -> Result<T, TaskError>,
    ) -> Result<Vec<T>, TaskError> {
        let Json::List(items) = self.value else { return Err(self.expected("a list")) };
        let (path, schema) = (self.path, self.schema);
        let item = |(index, value)| read(Field { path: format!("{path}[{index}]"), schema, value });
        items.into_iter().enumerate().map(item).collect()
    }

    pub fn or_null<T>(
        self,
        read: impl FnOnce(Field) -> Result<T, TaskError>,
    ) -> Result<Option<T>, TaskError> {
        if self.value == Json::Null { Ok(None) } else { read(self).map(Some) }
    }
}

fn repeats_a_key(value: &Json) -> bool {
    let mut seen = HashSet::new();
    matches!(value, Json::Object(entries) if entries.iter().any(|(key, _)| !seen.insert(key)))
}
