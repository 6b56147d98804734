//! `str()` and `repr()` of template values.

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

use crate::text::prompt::MAX_PROMPT_BYTES;

/// Deeper than any JSON that parses, and shallow enough for the stack.
const MAX_DEPTH: usize = 200;

pub fn to_str(value: &Value) -> Result<String, Error> {
    if value.is_undefined() || value.kind() == ValueKind::String {
        return Ok(value.to_string());
    }
    let mut out = String::new();
    write_repr(&mut out, value, 0)?;
    Ok(out)
}

/// Limits the output, since a template can cheaply build a value that is enormous when printed.
pub(super) fn check_size(bytes: usize, depth: usize) -> Result<(), Error> {
    if bytes > MAX_PROMPT_BYTES || depth > MAX_DEPTH {
        return Err(ErrorKind::OutOfFuel.into());
    }
    Ok(())
}

pub(super) fn as_float(value: &Value) -> Option<f64> {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    is_float.then(|| f64::try_from(value.clone()).ok())?
}

fn write_repr(out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
    check_size(out.len(), depth)?;
    let (open, close) = match value.kind() {
        ValueKind::Map => ("{", "}"),
        _ if value.is_tuple() => ("(", if value.len() == Some(1) { ",)" } else { ")" }),
        ValueKind::Seq | ValueKind::Iterable => ("[", "]"),
        _ => {
            out.push_str(&scalar_repr(value));
            return Ok(());
        }
    };
    out.push_str(open);
    for (index, item) in value.try_iter()?.enumerate() {
        if index > 0 {
            out.push_str(", ");
        }
        write_repr(out, &item, depth + 1)?;
        if value.kind() == ValueKind::Map {
            out.push_str(": ");
            write_repr(out, &value.get_item(&item)?, depth + 1)?;
        }
    }
    out.push_str(close);
    Ok(())
}

fn scalar_repr(value: &Value) -> String {
    match (value.as_str(), as_float(value)) {
        (Some(text), _) => string_repr(text),
        (_, Some(float)) => float_repr(float),
        _ if value.is_undefined() => "Undefined".into(),
        _ => value.to_string(),
    }
}

pub(super) fn float_repr(float: f64) -> String {
    let scientific = format!("{float:e}");
    let Some((digits, exponent)) = scientific.split_once('e') else {
        return scientific.to_lowercase();
    };
    match exponent.parse::<i32>() {
        Ok(exponent) if !(-4..16).contains(&exponent) => format!("{digits}e{exponent:+03}"),
        _ if float.fract() == 0.0 => format!("{float}.0"),
        _ => float.to_string(),
    }
}

fn string_repr(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for c in text.chars() {
        match c {
            '\\' | '\n' | '\r' | '\t' => out.extend(c.escape_default()),
            _ if c == quote => out.extend(['\\', c]),
            _ if is_printable(c) => out.push(c),
            '\0'..='\u{ff}' => out += &format!("\\x{:02x}", u32::from(c)),
            '\u{100}'..='\u{ffff}' => out += &format!("\\u{:04x}", u32::from(c)),
            _ => out += &format!("\\U{:08x}", u32::from(c)),
        }
    }
    out.push(quote);
    out
}

/// After a string's first character, Rust escapes the same Unicode categories as Python.
fn is_printable(c: char) -> bool {
    if c.is_ascii() {
        return !c.is_ascii_control();
    }
    String::from_iter([' ', c]).escape_debug().count() == 2
}
