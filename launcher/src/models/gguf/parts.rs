//! Joins the headers of a model's files, and checks that every tensor lies within its own.

use std::collections::BTreeMap;

use crynux_protocol::weights::gguf::BlockType;
use serde_json::{Map, Value};

use super::error::{GgufError, Problem};
use super::header::{self, Header, TensorEntry, TokenLists};
use super::source::{self, Source};
use crate::models::fields::{Fields, MAX_HEAD_DIM};

pub struct Parts<'a> {
    sources: &'a [&'a dyn Source],
    /// The first part's, since the others have only their numbers.
    pub metadata: Map<String, Value>,
    pub token_lists: TokenLists,
    /// Each tensor with the index of its file, by name.
    pub tensors: BTreeMap<String, (usize, TensorEntry)>,
}

impl<'a> Parts<'a> {
    /// `sources` is not empty.
    pub fn read(sources: &'a [&'a dyn Source]) -> Result<Self, GgufError> {
        let (metadata, token_lists, tensors) = Default::default();
        let mut parts = Self { sources, metadata, token_lists, tensors };
        for (file, source) in sources.iter().enumerate() {
            parts.add(file).map_err(GgufError::at(source.path()))?;
        }
        let actual = parts.tensors.len();
        match parts.metadata.get("split.tensors.count").and_then(Value::as_i64) {
            Some(expected) if sources.len() > 1 && expected != actual as i64 => {
                Err(parts.error(0, Problem::TensorCount { actual, expected }))
            }
            _ => Ok(parts),
        }
    }

    pub fn error(&self, file: usize, problem: impl Into<Problem>) -> GgufError {
        GgufError::at(self.sources[file].path())(problem)
    }

    fn add(&mut self, file: usize) -> Result<(), Problem> {
        let (source, named_of) = (self.sources[file], self.sources.len());
        let Header { metadata, token_lists, mut tensors, alignment } =
            header::parse(source::reader(source), source.size())?;
        let found = Fields(&metadata).integer("split.no", 0)?.saturating_add(1);
        // Merging the parts leaves a count of 0.
        let of = Fields(&metadata).integer("split.count", 1)?.max(1);
        if (found, of) != (file as i64 + 1, named_of as i64) {
            return Err(Problem::WrongPart { found, of, named: file + 1, named_of });
        }
        tensors.sort_by_key(|tensor| tensor.offset);
        check_extents(&tensors, alignment, source.size())?;
        for tensor in tensors {
            if let Some((_, twin)) = self.tensors.insert(tensor.name.clone(), (file, tensor)) {
                return Err(Problem::bad_tensor(&twin.name, "is listed twice"));
            }
        }
        if file == 0 {
            (self.metadata, self.token_lists) = (metadata, token_lists);
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The values of a tensor that has one for each rotating pair of a head, if it is there.
    pub fn rope_factors(&self, name: &str) -> Result<Option<Vec<f32>>, Problem> {
        let Some((file, tensor)) = self.tensors.get(name) else { return Ok(None) };
        let mut bytes = match (BlockType::from_id(tensor.type_id), &tensor.shape[..]) {
            (Some(BlockType::F32), &[pairs @ ..=MAX_HEAD_DIM]) => vec![0; 4 * pairs],
            _ => return Err(Problem::bad_tensor(name, "is not a short vector of F32")),
        };
        self.sources[*file].read_at(tensor.offset, &mut bytes)?;
        Ok(Some(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()))
    }
}

/// `tensors` are in the order of their offsets. They follow each other without gaps, so a wrong type
/// or shape shows. One of an unknown type has no known size, and is refused if the model needs it.
fn check_extents(tensors: &[TensorEntry], alignment: u64, size: u64) -> Result<(), Problem> {
    for (index, TensorEntry { name, shape, type_id, offset }) in tensors.iter().enumerate() {
        let Some(block_type) = BlockType::from_id(*type_id) else { continue };
        let elements = shape.iter().try_fold(1u64, |all, &size| all.checked_mul(size as u64));
        let blocks = elements.filter(|&it| it > 0).map(|it| it / block_type.columns() as u64);
        let bytes = blocks.and_then(|blocks| blocks.checked_mul(block_type.bytes() as u64));
        let is_whole = shape.last().is_some_and(|it| it.is_multiple_of(block_type.columns()));
        let Some(bytes) = bytes.filter(|_| is_whole) else {
            let problem = format!("has the shape {shape:?}, which {block_type:?} cannot store");
            return Err(Problem::bad_tensor(name, problem));
        };
        let end = offset.saturating_add(bytes);
        if end > size {
            return Err(Problem::Truncated { name: name.clone(), end, size });
        }
        if let Some(next) = tensors.get(index + 1)
            && next.offset != end.next_multiple_of(alignment)
        {
            let (next, room) = (&next.name, next.offset - offset);
            let problem =
                format!("takes {bytes} bytes as {block_type:?}, but {next} follows after {room}");
            return Err(Problem::bad_tensor(name, problem));
        }
    }
    Ok(())
}
