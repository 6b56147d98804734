//! pydantic 2.7.4's lax coercion to an integer, a float or a boolean, oddities included.

use super::syntax;
use crate::text::prompt::Json;

/// Saturates, since no setting tells such values apart.
pub fn integer(value: &Json) -> Option<i128> {
    match *value {
        Json::Bool(flag) => Some(flag.into()),
        Json::Integer(integer) => Some(integer),
        Json::Huge { negative } => Some(if negative { i128::MIN } else { i128::MAX }),
        Json::Float(float) => {
            (float.fract() == 0.0 && float.abs() < i64::MAX as f64).then_some(float as i128)
        }
        Json::String(ref text) => integer(&parse_integer(text)?),
        _ => None,
    }
}

pub fn float(value: &Json) -> Option<f64> {
    match *value {
        Json::Bool(flag) => Some(flag.into()),
        // From 19 digits on an integer is of another type, which is no float.
        Json::Integer(integer) if integer.unsigned_abs() < 10_u128.pow(18) => Some(integer as f64),
        Json::Float(float) => Some(float),
        // Either spaces or underscores, but not both.
        Json::String(ref text) => {
            text.trim().parse().or_else(|_| without_underscores(text).parse()).ok()
        }
        _ => None,
    }
}

pub fn boolean(value: &Json) -> Option<bool> {
    let Json::String(text) = value else {
        return integer(value).filter(|bit| matches!(bit, 0 | 1)).map(|bit| bit == 1);
    };
    match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" | "y" | "yes" | "on" => Some(true),
        "0" | "f" | "false" | "n" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Whether pydantic 2.12.5 may read it otherwise. It takes `"-05"`, and refuses `"-_5"`.
pub fn is_disputed_integer(value: &Json) -> bool {
    value.as_str().is_some_and(|text| text.contains("-0") || text.contains("-_"))
}

/// Whether pydantic 2.12.5 reads it otherwise. It takes an integer of any width.
pub fn is_disputed_float(value: &Json) -> bool {
    matches!(value, Json::Integer(_) | Json::Huge { .. }) && float(value).is_none()
}

/// Strips the sign, zeros and underscores in pydantic's order, by which `"0-5"` is -5 and `"-05"`
/// is invalid.
fn parse_integer(text: &str) -> Option<Json> {
    let text = text.trim();
    let text = text.strip_prefix('+').filter(|rest| !rest.starts_with('-')).unwrap_or(text);
    let text = match text.split_once('.') {
        Some((whole, zeros)) if !zeros.is_empty() && zeros.bytes().all(|byte| byte == b'0') => {
            whole
        }
        _ => text,
    };
    let text = match text.trim_start_matches(['0', '_']) {
        _ if !text.starts_with('0') => text,
        "" => &text[text.len() - 1..],
        significant => significant,
    };
    syntax::integer(&without_underscores(text))
}

/// Removes the underscores, if each stands alone between two other characters.
fn without_underscores(text: &str) -> String {
    if text.split('_').any(str::is_empty) { text.into() } else { text.replace('_', "") }
}
