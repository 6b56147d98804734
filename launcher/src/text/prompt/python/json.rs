//! Python's `json.dumps`, for template values.

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

use super::repr::{as_float, check_size, float_repr};

/// The keyword arguments of `json.dumps`.
pub struct JsonStyle {
    pub ensure_ascii: bool,
    pub indent: Option<String>,
    pub item_separator: String,
    pub key_separator: String,
    pub sort_keys: bool,
}

impl JsonStyle {
    pub fn dumps(&self, value: &Value) -> Result<String, Error> {
        let mut out = String::new();
        self.write(&mut out, value, 0)?;
        Ok(out)
    }

    fn write(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        check_size(out.len(), depth)?;
        match (value.kind(), value.as_str()) {
            (ValueKind::Map | ValueKind::Seq | ValueKind::Iterable, _) => {
                self.write_container(out, value, depth)?;
            }
            (_, Some(text)) => out.push_str(&json_string(text, self.ensure_ascii)),
            _ => out.push_str(&scalar_json(value)?),
        }
        Ok(())
    }

    fn write_container(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                out.push_str(&self.item_separator);
            }
            self.break_line(out, depth + 1);
            if is_map {
                let key = item.as_str().map_or_else(|| scalar_json(item), |key| Ok(key.into()))?;
                out.push_str(&json_string(&key, self.ensure_ascii));
                out.push_str(&self.key_separator);
                self.write(out, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(out, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.break_line(out, depth);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn break_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.push_str(&indent.repeat(depth));
        }
    }
}

/// A value that JSON writes without quotes or brackets.
fn scalar_json(value: &Value) -> Result<String, Error> {
    Ok(match (value.kind(), as_float(value)) {
        (_, Some(float)) => json_float(float),
        (ValueKind::None, _) => "null".into(),
        (ValueKind::Bool, _) => value.is_true().to_string(),
        (ValueKind::Number, _) => value.to_string(),
        _ => return Err(Error::new(ErrorKind::InvalidOperation, "the value has no JSON form")),
    })
}

pub fn json_float(float: f64) -> String {
    float_repr(float).replace("nan", "NaN").replace("inf", "Infinity")
}

/// `text` in quotes, escaped as `json.dumps` does.
pub fn json_string(text: &str, ensure_ascii: bool) -> String {
    let mut out = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' | '\n' | '\r' | '\t' => out.extend(c.escape_default()),
            '\u{8}' => out.push_str("\\b"),
            '\u{c}' => out.push_str("\\f"),
            _ if c < ' ' || (ensure_ascii && c > '~') => {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    out += &format!("\\u{unit:04x}");
                }
            }
            _ => out.push(c),
        }
    }
    out.push('"');
    out
}
