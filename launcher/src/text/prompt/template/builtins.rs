//! The template functions that transformers adds, and those where minijinja differs from Python.

use std::fmt::Write;

use chrono::NaiveDateTime;
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};
use minijinja_contrib::pycompat;

use super::rewrite::{ITERABLE, METHOD_PREFIX};
use crate::text::prompt::python::{self, JsonStyle};

const MAX_INDENT: usize = 1024;
const BYTES_PER_FUEL: usize = 64;

/// The message of `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Raised(pub String);

pub fn install(environment: &mut Environment<'static>) {
    environment.set_formatter(|out, _, value| Ok(out.write_str(&python::to_str(value)?)?));
    environment.set_unknown_method_callback(call_method);
    environment.add_function("raise_exception", |message: &Value| -> Result<Value, Error> {
        Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(python::to_str(message)?)))
    });
    environment.add_filter(ITERABLE, iterable);
    environment.add_filter("tojson", to_json);
    environment.add_filter("string", string);
    environment.add_filter("safe", string);
    environment.add_filter("trim", |value: &Value, chars: Option<&str>| -> Result<Value, Error> {
        Ok(python::strip(&python::to_str(value)?, "strip", chars).into())
    });
    environment
        .add_filter("list", |state: &State, value: Value| filters::list(state, iterable(value)?));
    environment.add_filter("join", join);
    environment.add_filter("upper", |state: &State, value: &Value| {
        charge_fuel(state, python::to_str(value)?.to_uppercase())
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
}

fn type_error(detail: &'static str) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail)
}

/// Fails on none, which minijinja would treat as an empty list.
fn iterable(value: Value) -> Result<Value, Error> {
    if value.is_none() { Err(type_error("none is not iterable")) } else { Ok(value) }
}

fn charge_fuel(state: &State, text: String) -> Result<Value, Error> {
    state.consume_fuel((text.len() / BYTES_PER_FUEL) as u64)?;
    Ok(text.into())
}

fn string(state: &State, value: Value) -> Result<Value, Error> {
    if value.kind() == ValueKind::String {
        Ok(value)
    } else {
        charge_fuel(state, python::to_str(&value)?)
    }
}

fn join(state: &mut State, value: Value, rest: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let rest = rest.into_values();
    let (positional, keywords): (&[Value], Kwargs) = from_args(&rest)?;
    let separator = argument(positional, 0, &keywords, "d")?.unwrap_or_default().to_string();
    let attribute = argument(positional, 1, &keywords, "attribute")?;
    keywords.assert_all_used()?;
    let mut parts = Vec::new();
    for mut item in iterable(value)?.try_iter()? {
        if let Some(path) = &attribute {
            item = path.to_string().split('.').try_fold(item, |item, key| item.get_attr(key))?;
        }
        let part = python::to_str(&item)?;
        state.consume_fuel(1 + ((part.len() + separator.len()) / BYTES_PER_FUEL) as u64)?;
        parts.push(part);
    }
    Ok(parts.join(&separator).into())
}

/// An optional argument, given by position or by name.
fn argument(
    positional: &[Value],
    index: usize,
    keywords: &Kwargs,
    name: &str,
) -> Result<Option<Value>, Error> {
    let named: Option<Value> = keywords.get(name)?;
    Ok(named.or_else(|| positional.get(index).filter(|value| !value.is_none()).cloned()))
}

fn to_json(state: &State, value: &Value, rest: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let rest = rest.into_values();
    let (positional, keywords): (&[Value], Kwargs) = from_args(&rest)?;
    let argument = |index, name| argument(positional, index, &keywords, name);
    let indent = argument(1, "indent")?.map(indentation).transpose()?;
    let (item_separator, key_separator) = match argument(2, "separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let style = JsonStyle {
        ensure_ascii: argument(0, "ensure_ascii")?.is_some_and(|flag| flag.is_true()),
        sort_keys: argument(3, "sort_keys")?.is_some_and(|flag| flag.is_true()),
        indent,
        item_separator,
        key_separator,
    };
    keywords.assert_all_used()?;
    charge_fuel(state, style.dumps(value)?)
}

fn indentation(indent: Value) -> Result<String, Error> {
    let text = match indent.as_str() {
        Some(text) => text.into(),
        None => " ".repeat(i64::try_from(indent)?.clamp(0, MAX_INDENT as i64 + 1) as usize),
    };
    if text.len() > MAX_INDENT { Err(ErrorKind::OutOfFuel.into()) } else { Ok(text) }
}

fn call_method(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let method = method.strip_prefix(METHOD_PREFIX).unwrap_or(method);
    let Some(text) = value.as_str() else {
        return pycompat::unknown_method_callback(state, value, method, args);
    };
    state.consume_fuel((text.len() / BYTES_PER_FUEL) as u64)?;
    let (positional, keywords): (&[Value], Kwargs) = from_args(args)?;
    Ok(match method {
        "strip" | "lstrip" | "rstrip" => {
            let (chars,) = from_args(args)?;
            python::strip(text, method, chars).into()
        }
        "split" | "rsplit" => {
            let separator = argument(positional, 0, &keywords, "sep")?;
            let separator = separator.as_ref().map(|value| value.as_str().unwrap_or_default());
            if separator == Some("") {
                return Err(ErrorKind::CannotUnpack.into());
            }
            let splits = argument(positional, 1, &keywords, "maxsplit")?;
            let splits = splits.and_then(|splits| splits.as_usize()).unwrap_or(usize::MAX);
            let parts =
                python::split(text, separator, splits.saturating_add(1), method == "rsplit");
            state.consume_fuel(parts.len() as u64)?;
            parts.into_iter().collect()
        }
        "splitlines" => {
            let keep = argument(positional, 0, &keywords, "keepends")?;
            let lines = python::split_lines(text, keep.is_some_and(|keep| keep.is_true()));
            state.consume_fuel(lines.len() as u64)?;
            lines.into_iter().collect()
        }
        "removeprefix" => text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "isspace" => (!text.is_empty() && text.chars().all(python::is_space)).into(),
        "title" => title(text).into(),
        _ => return pycompat::unknown_method_callback(state, value, method, args),
    })
}

/// `str.title`, where any character without case ends a word.
fn title(text: &str) -> String {
    let mut out = String::new();
    let mut in_word = false;
    for c in text.chars() {
        if in_word {
            out.extend(c.to_lowercase())
        } else {
            out.extend(c.to_uppercase())
        }
        in_word = c.is_lowercase() || c.is_uppercase();
    }
    out
}

/// `datetime.strftime` for a time without a zone.
pub fn strftime(now: NaiveDateTime, format: &str) -> Result<String, Error> {
    let adapt = |part: &str| part.replace("%f", "%6f").replace("%z", "").replace("%Z", "");
    let format = format.split("%%").map(adapt).collect::<Vec<_>>().join("%%");
    let mut out = String::new();
    write!(out, "{}", now.format(&format)).map_err(|_| ErrorKind::BadEscape)?;
    Ok(out)
}
