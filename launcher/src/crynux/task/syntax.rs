//! Reads a task's JSON with pydantic's own parser, which takes NaN, the infinities, wide integers
//! and repeated keys.

use jiter::{Jiter, JiterError, JsonError, JsonErrorType, Peek};

use super::{MAX_TASK_BYTES, TaskError};
use crate::text::prompt::Json;

const MAX_DEPTH: usize = 128;
/// A value takes far more memory than its text.
const MAX_VALUES: usize = 2_000_000;
/// pydantic 2.7.4's bound on the part before the point. Unlike today's jiter, it counts the sign.
const MAX_INTEGER_BYTES: usize = 4300;

enum ReadError {
    Syntax(JiterError),
    TooDeep,
    TooManyValues,
}

impl From<JiterError> for ReadError {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

/// Like [`parse`], after checking the task's size.
pub fn parse_task(text: &str) -> Result<Json, TaskError> {
    if text.len() as u64 > MAX_TASK_BYTES {
        let limit = MAX_TASK_BYTES >> 20;
        return Err(TaskError::unsupported(format_args!("a task over {limit} MiB")));
    }
    parse(text)
}

pub fn parse(text: &str) -> Result<Json, TaskError> {
    let mut reader = Reader { jiter: Jiter::new(text.as_bytes()).with_allow_inf_nan(), values: 0 };
    reader.document().map_err(|error| match error {
        ReadError::Syntax(error) => TaskError::invalid(format_args!(
            "the task is not valid JSON: {}",
            error.description(&reader.jiter)
        )),
        ReadError::TooDeep => {
            TaskError::unsupported(format_args!("JSON nested over {MAX_DEPTH} levels deep"))
        }
        ReadError::TooManyValues => {
            TaskError::unsupported(format_args!("a task of over {MAX_VALUES} values"))
        }
    })
}

/// Parses a text that is exactly one JSON integer.
pub fn integer(text: &str) -> Option<Json> {
    let digits = text.strip_prefix('-').unwrap_or(text);
    let is_plain = digits.bytes().all(|byte| byte.is_ascii_digit())
        && (digits == "0" || digits.starts_with(|first| first != '0'));
    (is_plain && text.len() <= MAX_INTEGER_BYTES)
        .then(|| text.parse().map_or(Json::Huge { negative: digits != text }, Json::Integer))
}

/// Builds the tree itself, since `jiter::JsonValue` has no limit on the number of values.
struct Reader<'a> {
    jiter: Jiter<'a>,
    values: usize,
}

impl Reader<'_> {
    fn document(&mut self) -> Result<Json, ReadError> {
        let value = self.value(0)?;
        self.jiter.finish()?;
        Ok(value)
    }

    fn value(&mut self, depth: usize) -> Result<Json, ReadError> {
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err(ReadError::TooManyValues);
        }
        Ok(match self.jiter.peek()? {
            Peek::Array | Peek::Object if depth == MAX_DEPTH => return Err(ReadError::TooDeep),
            Peek::Array => {
                let (mut items, mut next) = (Vec::new(), self.jiter.known_array()?);
                while next.is_some() {
                    items.push(self.value(depth + 1)?);
                    next = self.jiter.array_step()?;
                }
                Json::List(items)
            }
            Peek::Object => {
                let (mut entries, mut next) = (Vec::new(), self.jiter.known_object()?);
                while let Some(key) = next.map(String::from) {
                    entries.push((key, self.value(depth + 1)?));
                    next = self.jiter.next_key()?;
                }
                Json::Object(entries)
            }
            Peek::String => Json::String(self.jiter.known_str()?.into()),
            Peek::Null => self.jiter.known_null().map(|()| Json::Null)?,
            peek @ (Peek::True | Peek::False) => Json::Bool(self.jiter.known_bool(peek)?),
            peek => self.number(peek)?,
        })
    }

    fn number(&mut self, peek: Peek) -> Result<Json, JiterError> {
        let index = self.jiter.current_index();
        let text = String::from_utf8_lossy(self.jiter.known_number_bytes(peek)?);
        let fits = text.find(['.', 'e', 'E']).unwrap_or(text.len()) <= MAX_INTEGER_BYTES;
        let number = integer(&text).or_else(|| text.parse().ok().map(Json::Float));
        let out_of_range = JsonError { error_type: JsonErrorType::NumberOutOfRange, index };
        number.filter(|_| fits).ok_or(out_of_range.into())
    }
}
