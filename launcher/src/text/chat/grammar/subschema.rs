//! Makes a part of a schema into a schema of its own, with copies of all that it refers to.

use std::collections::HashMap;

use serde_json::{Map, Value};

use crate::text::grammar::{GrammarError, json_rule};

/// For a whole request, since each of many parameters may refer to the same large definition.
const MAX_COPIED_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Subschemas {
    copied_bytes: usize,
}

impl Subschemas {
    /// `part` is in `root`. `wrap` may put its copy inside another schema.
    pub fn detach(
        &mut self,
        part: &Value,
        root: &Value,
        wrap: impl FnOnce(Value) -> Value,
    ) -> Result<Value, GrammarError> {
        let mut targets = Targets { root, found: Vec::new(), indices: HashMap::new() };
        let mut schema = wrap(self.copy(part, &mut targets)?);
        let mut definitions = Map::new();
        while let Some(&target) = targets.found.get(definitions.len()) {
            definitions.insert(definitions.len().to_string(), self.copy(target, &mut targets)?);
        }
        if !definitions.is_empty() {
            schema["$defs"] = definitions.into();
        }
        Ok(schema)
    }

    /// The rule of `part` as JSON.
    pub fn json(&mut self, part: &Value, root: &Value) -> Result<String, GrammarError> {
        json_rule(&self.detach(part, root, |schema| schema)?)
    }

    /// The rule of one of these strings, which may come from a definition.
    pub fn choice(
        &mut self,
        strings: &[&str],
        rule_of: impl Fn(&str) -> String,
    ) -> Result<String, GrammarError> {
        let rules = Vec::from_iter(strings.iter().map(|string| rule_of(string))).join(" | ");
        self.count_copy(rules.len())?;
        Ok(format!("({rules})"))
    }

    /// For anything of a definition that goes into a parameter's rule.
    fn count_copy(&mut self, bytes: usize) -> Result<(), GrammarError> {
        self.copied_bytes += bytes;
        if self.copied_bytes > MAX_COPIED_BYTES {
            let unit = "bytes, with a copy of its definitions for each parameter";
            return Err(GrammarError::TooLarge { limit: MAX_COPIED_BYTES, unit });
        }
        Ok(())
    }

    fn copy(&mut self, schema: &Value, targets: &mut Targets) -> Result<Value, GrammarError> {
        let mut copy = match schema {
            Value::Object(keywords) => {
                let is_kept = |key: &str| !["$defs", "definitions", "$id"].contains(&key);
                let kept = keywords.iter().filter(|(key, _)| is_kept(key));
                kept.map(|(key, value)| (key.clone(), value.clone())).collect()
            }
            other => other.clone(),
        };
        self.count_copy(copy.to_string().len())?;
        targets.renumber(&mut copy)?;
        Ok(copy)
    }
}

struct Targets<'a> {
    root: &'a Value,
    found: Vec<&'a Value>,
    indices: HashMap<String, usize>,
}

impl Targets<'_> {
    /// Points each reference in `value` at its place among the copied definitions.
    fn renumber(&mut self, value: &mut Value) -> Result<(), GrammarError> {
        match value {
            Value::Array(items) => items.iter_mut().try_for_each(|item| self.renumber(item)),
            Value::Object(members) => {
                members.iter_mut().try_for_each(|(key, value)| match (key.as_str(), value) {
                    ("$ref", Value::String(reference)) => {
                        *reference = format!("#/$defs/{}", self.index(reference)?);
                        Ok(())
                    }
                    (_, value) => self.renumber(value),
                })
            }
            _ => Ok(()),
        }
    }

    fn index(&mut self, reference: &str) -> Result<usize, GrammarError> {
        if let Some(&index) = self.indices.get(reference) {
            return Ok(index);
        }
        let target = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
        let unknown = || GrammarError::Invalid("a `$ref` is not a plain JSON pointer".into());
        self.found.push(target.ok_or_else(unknown)?);
        self.indices.insert(reference.into(), self.found.len() - 1);
        Ok(self.found.len() - 1)
    }
}
