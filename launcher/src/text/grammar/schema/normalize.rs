//! Rewrites a schema with only the keywords that llguidance enforces, and with each `$ref` pointing
//! into one `$defs`. A rewrite may allow fewer values than the schema does, and never more.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::one_of::Prover;
use super::size::ExpandedSize;
use super::strings::runnable_pattern;
use crate::text::grammar::GrammarError;

const MAX_SUBSCHEMAS: usize = 10_000;
const MAX_EXPANDED_SUBSCHEMAS: usize = 200_000;
/// A short schema can name one long text many times.
const MAX_COPIED_BYTES: usize = 4 << 20;
const MAX_NESTING: usize = 128;
const MAX_PATTERN_BYTES: usize = 64 << 10;
/// llguidance compares every pair of them.
const MAX_KEY_PATTERNS: usize = 32;
const MAX_POINTER_CHARS: usize = 200;
const DEFINITIONS: &str = "#/$defs/";

pub(super) type Result<T> = std::result::Result<T, GrammarError>;

/// The result is always an object.
pub fn normalize(root: &Value) -> Result<Value> {
    let mut walk = Walk { root, at: "#".into(), ..Walk::default() };
    let mut schema = match walk.schema(root)?.0 {
        Value::Bool(true) => json!({}),
        Value::Bool(false) => return Err(GrammarError::Invalid("it allows no value".into())),
        schema => schema,
    };
    for (index, tag) in &walk.tags {
        require(&mut walk.definitions[*index], tag);
    }
    if !walk.definitions.is_empty() {
        schema["$defs"] =
            (0..).map(|index: usize| index.to_string()).zip(walk.definitions).collect();
    }
    let mut prover = Prover::new(&schema);
    if let Some((at, _)) = walk.choices.iter().find(|(_, it)| !prover.are_exclusive(it)) {
        let problem = "has options that cannot be told apart; give them different types or a required \
                       property with different constants, or use anyOf";
        return Err(refusal("oneOf", at, problem));
    }
    Ok(schema)
}

#[derive(Default)]
pub(super) struct Walk<'a> {
    root: &'a Value,
    /// The JSON pointer of the present subschema.
    at: String,
    nesting: usize,
    /// Whether a nested `$id` has changed what references are relative to.
    is_rebased: bool,
    subschemas: usize,
    copied_bytes: usize,
    pattern_bytes: usize,
    key_patterns: usize,
    definitions: Vec<Value>,
    /// The index in `definitions` of each pointer, and its size once that is known.
    known: HashMap<String, (usize, ExpandedSize)>,
    /// Properties that a `discriminator` requires of definitions.
    tags: Vec<(usize, String)>,
    /// The place and the options of each `oneOf`.
    choices: Vec<(String, Vec<Value>)>,
}

impl Walk<'_> {
    pub(super) fn refuse(&self, keyword: &str, problem: &str) -> GrammarError {
        refusal(keyword, &self.at, problem)
    }

    pub(super) fn count_subschemas(&mut self, count: usize) -> Result<()> {
        self.subschemas += count;
        within(self.subschemas, MAX_SUBSCHEMAS, "subschemas")
    }

    /// For all text that goes into the result.
    pub(super) fn count_copy(&mut self, bytes: usize) -> Result<()> {
        self.copied_bytes += bytes;
        within(self.copied_bytes, MAX_COPIED_BYTES, "bytes with references expanded")
    }

    pub(super) fn child(&mut self, path: &[&str], schema: &Value) -> Result<(Value, ExpandedSize)> {
        let length = self.at.len();
        for key in path {
            self.at += &format!("/{}", key.replace('~', "~0").replace('/', "~1"));
        }
        let normalized = self.schema(schema);
        self.at.truncate(length);
        normalized
    }

    pub(super) fn children(
        &mut self,
        keyword: &str,
        list: &Value,
    ) -> Result<(Vec<Value>, Vec<ExpandedSize>)> {
        let list = list.as_array().ok_or_else(|| self.refuse(keyword, "must be an array"))?;
        let child = |(index, it): (usize, _)| self.child(&[keyword, &index.to_string()], it);
        list.iter().enumerate().map(child).collect()
    }

    fn schema(&mut self, schema: &Value) -> Result<(Value, ExpandedSize)> {
        // A required property that is not listed is as much work as one that is.
        let required =
            schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let unlisted = required.filter(|name| schema["properties"].get(name).is_none());
        self.count_subschemas(1 + unlisted.count())?;
        let keywords = match schema {
            Value::Bool(_) => return Ok((schema.clone(), ExpandedSize::ONE)),
            // zod writes this for a value that is absent.
            _ if schema["not"] == json!({}) => return Ok((false.into(), ExpandedSize::ONE)),
            Value::Object(keywords) => keywords,
            _ => {
                let why = format!("the subschema at {} is not an object", shortened(&self.at));
                return Err(GrammarError::Invalid(why));
            }
        };
        let outer = (self.nesting, self.is_rebased);
        self.is_rebased |= keywords.contains_key("$id") && !std::ptr::eq(schema, self.root);
        self.nesting += 1;
        within(self.nesting, MAX_NESTING, "levels of subschemas and references")?;
        let (kept, size) = self.keywords(keywords)?;
        within(size.subschemas, MAX_EXPANDED_SUBSCHEMAS, "subschemas with references expanded")?;
        (self.nesting, self.is_rebased) = outer;
        Ok((kept.into(), size))
    }

    /// The new reference, and the size of what it names. A cycle counts once.
    pub(super) fn reference(&mut self, reference: &Value) -> Result<(Value, ExpandedSize)> {
        let fragment = reference.as_str().and_then(|it| it.strip_prefix('#'));
        let pointer = fragment.filter(|_| !self.is_rebased).and_then(percent_decoded);
        let root = self.root;
        let Some((target, pointer)) = pointer.and_then(|it| Some((root.pointer(&it)?, it))) else {
            let problem = "must point into the schema itself, as `#/$defs/name` does, and from \
                           outside any nested `$id`";
            return Err(self.refuse("$ref", problem));
        };
        if !self.known.contains_key(&pointer) {
            let index = self.definitions.len();
            self.definitions.push(Value::Null);
            self.known.insert(pointer.clone(), (index, ExpandedSize::ONE));
            let outer = std::mem::replace(&mut self.at, format!("#{pointer}"));
            let (definition, size) = self.schema(target)?;
            (self.at, self.definitions[index]) = (outer, definition);
            self.known.insert(pointer.clone(), (index, size));
        }
        let (index, size) = self.known[&pointer];
        Ok((format!("{DEFINITIONS}{index}").into(), size))
    }

    /// A reference to a normalised schema, for using it in several places.
    pub(super) fn define(&mut self, schema: Value) -> Value {
        self.definitions.push(schema);
        json!({"$ref": format!("{DEFINITIONS}{}", self.definitions.len() - 1)})
    }

    /// What a normalised schema names, if it is only a reference.
    pub(super) fn resolved<'a>(&'a self, schema: &'a Value) -> &'a Value {
        let index =
            definition_index(schema).filter(|_| schema.as_object().map(Map::len) == Some(1));
        index.map_or(schema, |index| &self.definitions[index])
    }

    /// Keeps a `oneOf` for its proof. pydantic leaves a tag that has a default out of `required`,
    /// and yet cannot read a value without it.
    pub(super) fn add_choice(&mut self, options: &mut [Value], tag: Option<&str>) -> Result<()> {
        self.count_copy(options.len() * tag.map_or(0, str::len))?;
        for (option, tag) in options.iter_mut().filter_map(|option| Some((option, tag?))) {
            self.tags.extend(definition_index(option).map(|index| (index, tag.into())));
            require(option, tag);
        }
        self.choices.push((shortened(&self.at), options.into()));
        Ok(())
    }

    pub(super) fn pattern(&mut self, keyword: &str, pattern: Option<&str>) -> Result<String> {
        let pattern = pattern.ok_or_else(|| self.refuse(keyword, "must be a string"))?;
        self.key_patterns += usize::from(keyword != "pattern");
        within(self.key_patterns, MAX_KEY_PATTERNS, "patterns for keys")?;
        self.pattern_bytes += pattern.len();
        within(self.pattern_bytes, MAX_PATTERN_BYTES, "bytes of patterns")?;
        runnable_pattern(pattern).map_err(|problem| self.refuse(keyword, &problem))
    }
}

fn definition_index(schema: &Value) -> Option<usize> {
    schema["$ref"].as_str()?.strip_prefix(DEFINITIONS)?.parse().ok()
}

fn require(schema: &mut Value, property: &str) {
    if schema["properties"].get(property).is_some() {
        match &mut schema["required"] {
            Value::Array(names) if names.iter().any(|name| name == property) => {}
            Value::Array(names) => names.push(property.into()),
            absent => *absent = json!([property]),
        }
    }
}

fn percent_decoded(text: &str) -> Option<String> {
    let mut parts = text.split('%');
    let mut bytes = Vec::from(parts.next()?);
    for part in parts {
        let (digits, rest) = part.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok()
}

pub(super) fn within(count: usize, limit: usize, unit: &'static str) -> Result<()> {
    if count > limit { Err(GrammarError::TooLarge { limit, unit }) } else { Ok(()) }
}

fn refusal(keyword: &str, at: &str, problem: &str) -> GrammarError {
    GrammarError::Keyword { keyword: keyword.into(), at: shortened(at), problem: problem.into() }
}

fn shortened(pointer: &str) -> String {
    pointer.chars().take(MAX_POINTER_CHARS).collect()
}
