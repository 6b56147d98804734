//! Parses the header of one GGUF file: its metadata, and its table of tensors.
//!
//! No length in the file is trusted. Each is checked against a limit and the file's size before
//! anything is allocated for it.

use std::io::Read;

use serde_json::{Map, Value};

use super::error::Problem;
use crate::models::FileProblem;
use crate::models::fields::{Fields, MAX_LAYERS, MAX_VOCAB};

pub const MAGIC: [u8; 4] = *b"GGUF";
// The largest headers in use have about 16 MB, 100 keys and 2,000 tensors.
const MAX_BYTES: u64 = 128 << 20;
const MAX_KEYS: u64 = 1 << 12;
const MAX_TENSORS: u64 = 1 << 16;
const MAX_NAME_BYTES: u64 = 1 << 10;
const MAX_DIMENSIONS: u32 = 4;
const MAX_NESTING: usize = 8;
const DEFAULT_ALIGNMENT: usize = 32;

// The types of values. The others are integers and float64.
const FLOAT32: u32 = 6;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub struct Header {
    /// All but the lists that are longer than any model has layers.
    pub metadata: Map<String, Value>,
    pub token_lists: TokenLists,
    pub tensors: Vec<TensorEntry>,
    pub alignment: u64,
}

#[derive(Default)]
pub struct TokenLists {
    pub tokens: Vec<String>,
    pub merges: Vec<String>,
    pub scores: Vec<f32>,
    pub types: Vec<i64>,
}

pub struct TensorEntry {
    pub name: String,
    /// Outermost first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// From the start of the file.
    pub offset: u64,
}

/// `size` is the whole file's.
pub fn parse(input: impl Read, size: u64) -> Result<Header, Problem> {
    let mut parser = Parser { input, position: 0, size };
    if size >= MAGIC.len() as u64 && parser.bytes()? != MAGIC {
        return Err(Problem::NotGguf);
    }
    match parser.u32()? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 2 | 3) => return Err(Problem::BigEndian),
        version => return Err(Problem::Version(version)),
    }
    let (tensors, keys) = (parser.count("tensors", MAX_TENSORS)?, parser.count("keys", MAX_KEYS)?);
    let (mut metadata, mut token_lists) = (Map::new(), TokenLists::default());
    for _ in 0..keys {
        let key = parser.name()?;
        let value = parser.entry(&key, &mut token_lists)?;
        if metadata.insert(key.clone(), value).is_some() {
            return Err(Problem::Damaged(format!("it has the key {key} twice")));
        }
    }
    let mut tensors = (0..tensors).map(|_| parser.tensor()).collect::<Result<Vec<_>, _>>()?;

    let alignment = Fields(&metadata).size("general.alignment", DEFAULT_ALIGNMENT, 1 << 30)? as u64;
    let data = parser.position.next_multiple_of(alignment);
    for tensor in &mut tensors {
        if !tensor.offset.is_multiple_of(alignment) {
            return Err(Problem::bad_tensor(&tensor.name, "has an offset that is not aligned"));
        }
        tensor.offset = tensor.offset.saturating_add(data);
    }
    Ok(Header { metadata, token_lists, tensors, alignment })
}

struct Parser<R> {
    input: R,
    position: u64,
    size: u64,
}

impl<R: Read> Parser<R> {
    /// Accounts for bytes that are about to be read.
    fn advance(&mut self, bytes: u64) -> Result<(), Problem> {
        self.position = self.position.saturating_add(bytes);
        match self.position {
            end if end > MAX_BYTES => Err(Problem::TooLarge { what: "bytes", limit: MAX_BYTES }),
            end if end > self.size => Err(FileProblem::TruncatedHeader(self.size).into()),
            _ => Ok(()),
        }
    }

    fn bytes<const COUNT: usize>(&mut self) -> Result<[u8; COUNT], Problem> {
        self.advance(COUNT as u64)?;
        let mut bytes = [0; COUNT];
        self.input.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32, Problem> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Problem> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &'static str, limit: u64) -> Result<u64, Problem> {
        let count = self.u64()?;
        if count <= limit { Ok(count) } else { Err(Problem::TooLarge { what, limit }) }
    }

    /// Some old vocabularies hold a few tokens that are not UTF-8, which no text can match.
    fn string(&mut self, what: &'static str, limit: u64) -> Result<String, Problem> {
        let length = self.count(what, limit)?;
        self.advance(length)?;
        let mut bytes = vec![0; length as usize];
        self.input.read_exact(&mut bytes)?;
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|broken| String::from_utf8_lossy(broken.as_bytes()).into()))
    }

    fn text(&mut self) -> Result<String, Problem> {
        self.string("bytes", MAX_BYTES)
    }

    /// A key or a tensor's name, which messages may quote.
    fn name(&mut self) -> Result<String, Problem> {
        Ok(self.string("bytes in a name", MAX_NAME_BYTES)?.replace(char::is_control, "\u{fffd}"))
    }

    /// A key's value, which is null if it has gone into `lists`.
    fn entry(&mut self, key: &str, lists: &mut TokenLists) -> Result<Value, Problem> {
        let kind = self.u32()?;
        if kind != ARRAY {
            return self.scalar(kind);
        }
        let (kind, length) = self.array_start()?;
        let items = 0..length;
        match (key.strip_prefix("tokenizer.ggml."), kind) {
            (Some("tokens"), STRING) => {
                lists.tokens = items.map(|_| self.text()).collect::<Result<_, _>>()?;
            }
            (Some("merges"), STRING) => {
                lists.merges = items.map(|_| self.text()).collect::<Result<_, _>>()?;
            }
            (Some("scores"), FLOAT32) => {
                let score = |_| self.bytes().map(f32::from_le_bytes);
                lists.scores = items.map(score).collect::<Result<_, _>>()?;
            }
            (Some("token_type"), _) => {
                lists.types = items.map(|_| self.integer(kind)).collect::<Result<_, _>>()?;
            }
            _ if kind != ARRAY && length <= MAX_LAYERS as u64 => {
                return items.map(|_| self.scalar(kind)).collect();
            }
            _ => self.skip(kind, length, 1)?,
        }
        Ok(Value::Null)
    }

    fn array_start(&mut self) -> Result<(u32, u64), Problem> {
        Ok((self.u32()?, self.count("items in a list", MAX_VOCAB as u64)?))
    }

    fn skip(&mut self, kind: u32, length: u64, nesting: usize) -> Result<(), Problem> {
        if nesting > MAX_NESTING {
            return Err(Problem::TooLarge { what: "levels of lists", limit: MAX_NESTING as u64 });
        }
        (0..length).try_for_each(|_| match kind {
            ARRAY => self.array_start().and_then(|(of, length)| self.skip(of, length, nesting + 1)),
            FLOAT32 => self.u32().map(drop),
            _ => self.scalar(kind).map(drop),
        })
    }

    fn scalar(&mut self, kind: u32) -> Result<Value, Problem> {
        Ok(match kind {
            // By way of its shortest decimal, 1e-5 is again the float64 that `config.json` had.
            FLOAT32 => f32::from_le_bytes(self.bytes()?).to_string().parse::<f64>().ok().into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            BOOL => (self.bytes()? != [0]).into(),
            STRING => self.text()?.into(),
            _ => self.integer(kind)?.into(),
        })
    }

    fn integer(&mut self, kind: u32) -> Result<i64, Problem> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            10 => self.u64()?.try_into().unwrap_or(i64::MAX),
            11 => i64::from_le_bytes(self.bytes()?),
            _ => return Err(Problem::Damaged(format!("a value has the unexpected type {kind}"))),
        })
    }

    fn tensor(&mut self) -> Result<TensorEntry, Problem> {
        let (name, dimensions) = (self.name()?, self.u32()?);
        if !(1..=MAX_DIMENSIONS).contains(&dimensions) {
            return Err(Problem::bad_tensor(&name, format!("has {dimensions} dimensions")));
        }
        let sizes = (0..dimensions).map(|_| self.u64().map(|size| size as usize));
        let mut shape = sizes.collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        Ok(TensorEntry { name, shape, type_id: self.u32()?, offset: self.u64()? })
    }
}
