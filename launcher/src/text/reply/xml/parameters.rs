//! Splits a call into its parameters, or gives up if one value might contain another parameter.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::Value;

use super::schema::{as_json, parameter_types};
use crate::text::reply::lexer::{PARAMETER_END, Tag, name_in};

/// This also matches the tags of other XML, and misspelt ones.
const PARAMETER_PREFIX: &str = "<parameter";

/// A tag, and its position in the call.
#[derive(Clone, Debug)]
pub(super) struct TagSpan {
    pub tag: Tag,
    pub span: Range<usize>,
    pub starts_line: bool,
    /// Only whitespace lies between it and the tag before.
    pub follows_tag: bool,
}

impl TagSpan {
    pub fn ends_line(&self, text: &str) -> bool {
        text[self.span.end..].starts_with(['\r', '\n'])
    }

    pub fn name<'a>(&self, text: &'a str) -> &'a str {
        name_in(&text[self.span.clone()])
    }
}

/// How to read a `<parameter=…>` tag inside a value.
#[derive(Clone, Copy, PartialEq)]
enum InnerTag {
    /// Part of the value, which also holds its closing tag.
    Nested,
    /// The next parameter, after a closing tag was left out.
    Next,
}

struct Parameter<'a> {
    key: &'a str,
    value: &'a str,
    /// The tags in the value.
    tags: &'a [TagSpan],
    is_closed: bool,
}

/// The arguments as JSON. `text` ends with the last parameter, and `tags` begin with the first.
pub(super) fn parse(text: &str, tags: &[TagSpan], schema: &Value) -> Option<String> {
    let parameters = Some(split(text, tags, InnerTag::Nested))
        .filter(|all| all.iter().all(|it| it.is_closed))
        .or_else(|| {
            Some(split(text, tags, InnerTag::Next)).filter(|it| lacks_only_closing_tags(it, schema))
        })?;
    let (mut given, mut members) = (HashMap::new(), Vec::new());
    for &Parameter { key, value, .. } in &parameters {
        match given.insert(key, value) {
            None => {
                let value = as_json(value, &parameter_types(key, schema));
                members.push(format!("{}: {value}", Value::from(key)));
            }
            Some(earlier) if earlier == value => {}
            Some(_) => return None,
        }
    }
    let is_absent = |key: &str| schema["properties"].get(key).is_some() && !given.contains_key(key);
    let is_ambiguous =
        parameters.iter().any(|it| it.may_contain_parameter(text, schema, is_absent));
    (!is_ambiguous).then(|| format!("{{{}}}", members.join(", ")))
}

/// The template puts a value on lines of its own; any other whitespace belongs to it.
pub(super) fn without_line_breaks(value: &str) -> &str {
    let value = value.strip_prefix('\n').unwrap_or(value);
    value.strip_suffix('\n').unwrap_or(value)
}

fn split<'a>(text: &'a str, tags: &'a [TagSpan], inner_tag: InnerTag) -> Vec<Parameter<'a>> {
    let parameter = |open: usize, close: usize, is_closed| {
        let end = tags.get(close).map_or(text.len(), |tag_span| tag_span.span.start);
        let value = without_line_breaks(&text[tags[open].span.end..end]);
        Parameter { key: tags[open].name(text), value, tags: &tags[open + 1..close], is_closed }
    };
    let can_close = can_close(text, tags);
    let (mut parameters, mut open, mut depth) = (Vec::new(), None, 0);
    for (at, tag_span) in tags.iter().enumerate() {
        let Some(first) = open else {
            open = (tag_span.tag == Tag::Parameter).then_some(at);
            continue;
        };
        let is_outside_prose = tag_span.starts_line || !tags[first].ends_line(text);
        let is_repeat = at == first + 1 && tag_span.follows_tag;
        match tag_span.tag {
            Tag::Parameter if is_repeat && tag_span.name(text) == tags[first].name(text) => {
                open = Some(at);
            }
            Tag::Parameter if is_outside_prose && inner_tag == InnerTag::Nested => depth += 1,
            Tag::Parameter if is_outside_prose => {
                parameters.push(parameter(first, at, false));
                open = Some(at);
            }
            Tag::ParameterEnd if depth > 0 => depth -= 1,
            Tag::ParameterEnd if can_close[at] => {
                let candidate = parameter(first, at, true);
                let closes = match tags.get(at + 1) {
                    // The tag is doubled, unless the value ends with one of its own.
                    Some(next) if next.tag == Tag::ParameterEnd => {
                        is_outside_prose
                            && !tag_span.follows_tag
                            && !candidate.value.contains(PARAMETER_PREFIX)
                    }
                    Some(next) => is_outside_prose || next.starts_line || next.ends_line(text),
                    None => true,
                };
                if closes {
                    parameters.push(candidate);
                    open = None;
                }
            }
            _ => {}
        }
    }
    parameters.extend(open.map(|first| parameter(first, tags.len(), false)));
    parameters
}

/// For each tag, whether only `</parameter>` lies between it and the next parameter or the end.
fn can_close(text: &str, tags: &[TagSpan]) -> Vec<bool> {
    let mut can = vec![false; tags.len()];
    for (at, tag_span) in tags.iter().enumerate().rev() {
        can[at] = match tags.get(at + 1) {
            None => tag_span.span.end == text.len(),
            Some(next) if next.tag == Tag::ParameterEnd => next.follows_tag && can[at + 1],
            Some(next) => next.follows_tag && next.tag == Tag::Parameter,
        };
    }
    can
}

/// Whether missing closing tags are all that is wrong.
fn lacks_only_closing_tags(parameters: &[Parameter], schema: &Value) -> bool {
    let is_known = |key| schema["properties"].as_object().is_none_or(|all| all.contains_key(key));
    let has_stray_tag = |it: &Parameter| {
        it.tags.iter().any(|tag_span| {
            tag_span.starts_line || (!it.is_closed && tag_span.tag == Tag::ParameterEnd)
        })
    };
    parameters.windows(2).all(|pair| pair[0].is_closed || is_known(pair[1].key))
        && !parameters.iter().any(|it| has_stray_tag(it) || it.has_misspelt_end())
}

impl Parameter<'_> {
    /// Whether it lacks `</parameter>`, and ends by closing something that it has not opened.
    fn has_misspelt_end(&self) -> bool {
        let Some((before, tag)) = self.value.trim_end().rsplit_once("</") else { return false };
        let name = tag.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
        let is_last = !tag.trim_end_matches('>').contains(['>', '\n']);
        !self.is_closed && is_last && !before.contains(&format!("<{name}"))
    }

    /// `is_absent` is true for the tool's parameters that the call does not give.
    fn may_contain_parameter(
        &self,
        text: &str,
        schema: &Value,
        is_absent: impl Fn(&str) -> bool,
    ) -> bool {
        if self
            .tags
            .iter()
            .any(|tag_span| tag_span.tag == Tag::Parameter && is_absent(tag_span.name(text)))
        {
            return true;
        }
        let lacks_one = || {
            let declared = schema["properties"].as_object().into_iter().flat_map(|all| all.keys());
            let later = declared.map(String::as_str).skip_while(|&key| key != self.key);
            let required =
                schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
            later.chain(required).any(&is_absent)
        };
        let Some((before, after)) = self.value.split_once(PARAMETER_END) else {
            // The next opening tag may be misspelt, and then its closing tag was mistaken for this
            // parameter's.
            return self.value.lines().any(|line| line.starts_with(PARAMETER_PREFIX))
                && lacks_one();
        };
        // After a closing tag that closes nothing, an opening tag may be missing or misspelt.
        let is_outside_prose = before.ends_with('\n') || after.starts_with('\n');
        let is_followed = !after.trim().is_empty() && !after.trim_start().starts_with("</");
        if !is_outside_prose || before.contains(PARAMETER_PREFIX) || !is_followed {
            return false;
        }
        after.trim_start().starts_with(PARAMETER_PREFIX) || lacks_one()
    }
}
