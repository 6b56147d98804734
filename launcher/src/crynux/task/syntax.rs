//! A task's JSON text, read as pydantic 2.7.4 reads it: with NaN, the infinities, wide integers
//! and repeated keys.

use super::TaskError;
use crate::text::prompt::Json;

const MAX_DEPTH: usize = 128;
/// A value takes far more memory than its text.
const MAX_VALUES: usize = 2_000_000;
/// pydantic's own bound on the part before the point, sign included.
const MAX_INTEGER_BYTES: usize = 4300;

pub fn parse(text: &str) -> Result<Json, TaskError> {
    let mut reader = Reader { text, at: 0, values: 0 };
    let value = reader.value(0)?;
    if reader.peek().is_some() { Err(reader.expected("the end")) } else { Ok(value) }
}

/// A text that is exactly one JSON integer.
pub fn integer(text: &str) -> Option<Json> {
    let digits = text.strip_prefix('-').unwrap_or(text);
    let is_plain = digits.bytes().all(|byte| byte.is_ascii_digit())
        && (digits == "0" || digits.starts_with(|first| first != '0'));
    (is_plain && text.len() <= MAX_INTEGER_BYTES)
        .then(|| text.parse().map_or(Json::Huge { negative: digits != text }, Json::Integer))
}

struct Reader<'a> {
    text: &'a str,
    at: usize,
    values: usize,
}

impl<'a> Reader<'a> {
    fn expected(&self, what: &str) -> TaskError {
        let before = &self.text[..self.at];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        TaskError::invalid(format_args!(
            "the task is not valid JSON: expected {what} at line {line} column {column}"
        ))
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    /// `wanted` must treat all bytes past ASCII alike, so that no character is split.
    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> &'a str {
        let start = self.at;
        self.at += self.rest().iter().take_while(|&&byte| wanted(byte)).count();
        &self.text[start..self.at]
    }

    fn take(&mut self, word: &str) -> bool {
        let found = self.rest().starts_with(word.as_bytes());
        self.at += if found { word.len() } else { 0 };
        found
    }

    /// The next byte that is not a space.
    fn peek(&mut self) -> Option<u8> {
        self.take_while(|byte| matches!(byte, b' ' | b'\t' | b'\n' | b'\r'));
        self.rest().first().copied()
    }

    fn take_spaced(&mut self, mark: &str) -> bool {
        self.peek().is_some() && self.take(mark)
    }

    fn value(&mut self, depth: usize) -> Result<Json, TaskError> {
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err(TaskError::unsupported(format_args!("a task of over {MAX_VALUES} values")));
        }
        match self.peek() {
            Some(b'[' | b'{') if depth == MAX_DEPTH => Err(TaskError::unsupported(format_args!(
                "JSON nested over {MAX_DEPTH} levels deep"
            ))),
            Some(b'[') => self.items("]", |reader| reader.value(depth + 1)).map(Json::List),
            Some(b'{') => self.items("}", |reader| reader.entry(depth + 1)).map(Json::Object),
            Some(b'"') => self.string().map(Json::String),
            _ if self.take("null") => Ok(Json::Null),
            _ if self.take("true") => Ok(Json::Bool(true)),
            _ if self.take("false") => Ok(Json::Bool(false)),
            _ if self.take("NaN") => Ok(Json::Float(f64::NAN)),
            _ if self.take("Infinity") => Ok(Json::Float(f64::INFINITY)),
            _ if self.take("-Infinity") => Ok(Json::Float(f64::NEG_INFINITY)),
            _ => self.number().ok_or_else(|| self.expected("a value")),
        }
    }

    fn items<T>(
        &mut self,
        close: &str,
        item: impl Fn(&mut Self) -> Result<T, TaskError>,
    ) -> Result<Vec<T>, TaskError> {
        self.at += 1;
        let mut items = Vec::new();
        while !self.take_spaced(close) {
            if !items.is_empty() && !self.take(",") {
                return Err(self.expected(&format!("a comma or {close}")));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn entry(&mut self, depth: usize) -> Result<(String, Json), TaskError> {
        if self.peek() != Some(b'"') {
            return Err(self.expected("a key in double quotes"));
        }
        let key = self.string()?;
        if self.take_spaced(":") {
            Ok((key, self.value(depth)?))
        } else {
            Err(self.expected("a colon"))
        }
    }

    fn digits(&mut self) -> Option<()> {
        (!self.take_while(|byte| byte.is_ascii_digit()).is_empty()).then_some(())
    }

    fn number(&mut self) -> Option<Json> {
        let start = self.at;
        self.take("-");
        self.digits()?;
        let (whole, whole_end) = (integer(&self.text[start..self.at])?, self.at);
        if self.take(".") {
            self.digits()?;
        }
        if self.take("e") || self.take("E") {
            let _signed = self.take("+") || self.take("-");
            self.digits()?;
        }
        if self.at == whole_end {
            return Some(whole);
        }
        self.text[start..self.at].parse().ok().map(Json::Float)
    }

    fn string(&mut self) -> Result<String, TaskError> {
        self.at += 1;
        let mut text = String::new();
        loop {
            text += self.take_while(|byte| byte >= b' ' && byte != b'"' && byte != b'\\');
            if self.take("\"") {
                return Ok(text);
            } else if !self.take("\\") {
                return Err(self.expected("a closing quote"));
            }
            text.push(self.escaped().ok_or_else(|| self.expected("a whole character's escape"))?);
        }
    }

    fn escaped(&mut self) -> Option<char> {
        if self.take("u") {
            let first = self.code_unit()?;
            let is_pair = (0xd800..0xdc00).contains(&first) && self.take("\\u");
            let second = if is_pair { self.code_unit() } else { None };
            return char::decode_utf16([first].into_iter().chain(second)).next()?.ok();
        }
        let meant = match *self.rest().first()? {
            b'b' => '\u{8}',
            b'f' => '\u{c}',
            b'n' => '\n',
            b'r' => '\r',
            b't' => '\t',
            itself @ (b'"' | b'\\' | b'/') => itself.into(),
            _ => return None,
        };
        self.at += 1;
        Some(meant)
    }

    fn code_unit(&mut self) -> Option<u16> {
        let digits =
            self.text.get(self.at..self.at + 4).filter(|digits| !digits.starts_with('+'))?;
        let unit = u16::from_str_radix(digits, 16).ok()?;
        self.at += 4;
        Some(unit)
    }
}
