//! Finds each of a description's tensors in a GGUF model, and says how conversion changed it.

use std::collections::{BTreeMap, BTreeSet};

use crynux_protocol::description::{Description, Mixer, NormKind, Part, TensorId, TensorSpec};
use crynux_protocol::weights::gguf::{AxisSwap, BlockType, GgufTensor, Transform};

use super::error::{GgufError, Problem};
use super::header::TensorEntry;
use super::parts::Parts;
use super::rope;
use super::tensor_names::{StoredAs, ways_to_store};
use crate::models::Unsupported;

pub type Tensors = BTreeMap<TensorId, GgufTensor>;

/// Only Qwen3-Next's earliest files keep its input projections joined, as its checkpoints do.
pub fn fit_projections(model: &mut Description, parts: &Parts) {
    for (block, layer) in model.layers.iter_mut().enumerate() {
        if let Mixer::Linear(linear) = &mut layer.mixer {
            linear.joins_inputs &= parts.has(&format!("blk.{block}.ssm_in.weight"));
        }
    }
}

/// A tensor that the model has no use for is refused, since llama.cpp may have one.
pub fn locate(model: &Description, parts: &Parts) -> Result<Tensors, GgufError> {
    let has_draft_layers = parts.metadata.keys().any(|key| key.ends_with(".nextn_predict_layers"));
    if has_draft_layers && !has_block(parts, 0) && has_block(parts, model.layers.len()) {
        let why = "use a file that has the model and its head together, which needs no --draft";
        let head_alone = Unsupported::new("a prediction head in a file of its own", why);
        return Err(parts.error(0, head_alone));
    }
    let (located, mut used) = locate_from(0, model, parts)?;
    used.extend(rope::TENSORS);
    let predicts_further_tokens =
        |name: &str| has_draft_layers && block_of(name) >= Some(model.layers.len());
    let is_unknown = |name: &str| !used.contains(name) && !predicts_further_tokens(name);
    match parts.tensors.iter().find(|(name, _)| is_unknown(name)) {
        Some((name, (file, _))) => Err(parts.error(*file, Problem::UnknownTensor(name.clone()))),
        None => Ok(located),
    }
}

/// The prediction head in the block after the model's last, if there is such a block. Copies of the
/// embedding and the LM head that it may have there are not used.
pub fn locate_head(
    model: &Description,
    parts: &Parts,
) -> Result<Option<(Description, Tensors)>, GgufError> {
    let (mut head, block) = (model.prediction_head(), model.layers.len());
    if !has_block(parts, block) {
        return Ok(None);
    }
    let (tensors, _) = locate_from(block, &head, parts)?;
    head.set_formats(|tensor| tensors[&tensor.id].format());
    Ok(Some((head, tensors)))
}

fn has_block(parts: &Parts, block: usize) -> bool {
    parts.tensors.keys().any(|name| block_of(name) == Some(block))
}

fn block_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}

/// Also returns the names of the stored tensors that it has used.
fn locate_from<'a>(
    first_block: usize,
    model: &Description,
    parts: &'a Parts,
) -> Result<(Tensors, BTreeSet<&'a str>), GgufError> {
    let (mut located, mut used) = (BTreeMap::new(), BTreeSet::new());
    // Layer by layer, so that metadata that lies about their number is refused early.
    let layers = (0..model.layers.len()).flat_map(|layer| model.tensors_with(layer..layer + 1));
    for tensor in layers {
        let mut ways = ways_to_store(model, first_block, &tensor);
        let Some((way, (file, entry))) =
            ways.iter().find_map(|way| Some((way, parts.tensors.get(&way.name)?)))
        else {
            return Err(parts.error(0, Problem::MissingTensor(ways.swap_remove(0).name)));
        };
        let found = check(model, &tensor, way, *file, entry);
        located.insert(tensor.id, found.map_err(|problem| parts.error(*file, problem))?);
        used.insert(entry.name.as_str());
    }
    Ok((located, used))
}

fn check(
    model: &Description,
    tensor: &TensorSpec,
    way: &StoredAs,
    file: usize,
    entry: &TensorEntry,
) -> Result<GgufTensor, Problem> {
    let name = || entry.name.clone();
    let block_type = BlockType::from_id(entry.type_id)
        .ok_or_else(|| Problem::Type { name: name(), id: entry.type_id })?;
    // Writers differ in whether they keep dimensions of 1.
    let sizes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
    if sizes(&entry.shape) != sizes(&way.shape) {
        let (actual, expected) = (entry.shape.clone(), way.shape.clone());
        return Err(Problem::Shape { name: name(), actual, expected });
    }
    let depth = model.depth_of(tensor);
    if !depth.is_multiple_of(block_type.columns()) {
        return Err(Problem::bad_tensor(&entry.name, format!("is {block_type:?}, but no matrix")));
    }
    let part = tensor.id.part;
    Ok(GgufTensor {
        file,
        offset: entry.offset + way.first_row as u64 * block_type.row_bytes(depth) as u64,
        block_type,
        row_order: row_order(model, tensor),
        column_order: value_head_order(model, tensor, depth).filter(|_| part == Part::LinearOutput),
        transform: transform(model, part),
    })
}

fn row_order(model: &Description, tensor: &TensorSpec) -> Option<AxisSwap> {
    use Part::*;
    let is_llama = ["llama", "mistral", "ministral3", "mixtral"].contains(&model.family.as_str());
    match tensor.id.part {
        // ggml rotates neighbouring dimensions of Llama's heads, where we rotate one of each half.
        Query | Key if is_llama => {
            let head_dim = model.layers[tensor.id.layer?].attention()?.head_dim;
            Some(AxisSwap { outer: 2, inner: head_dim / 2, run: 1 })
        }
        LinearValue | ValueConv | LinearGate | Beta | TimeStep | TimeStepBias | Decay => {
            value_head_order(model, tensor, tensor.shape[0])
        }
        _ => None,
    }
}

/// Value heads that share a key head are neighbours for us. In a file of Qwen3.5, they take turns
/// with the other key heads'. `size` is that of all heads together.
fn value_head_order(model: &Description, tensor: &TensorSpec, size: usize) -> Option<AxisSwap> {
    let linear = model.layers[tensor.id.layer?].linear_attention()?;
    let (outer, inner) = (linear.key_heads, linear.values_per_key());
    let take_turns = outer > 1 && inner > 1 && model.family != "qwen3_next";
    take_turns.then_some(AxisSwap { outer, inner, run: size / linear.value_heads })
}

fn transform(model: &Description, part: Part) -> Option<Transform> {
    use Part::*;
    match part {
        Decay => Some(Transform::NegativeExp),
        AttentionNorm | QueryNorm | KeyNorm | AttentionResultNorm | MlpNorm | MlpResultNorm
        | FinalNorm | EmbeddingNorm | HiddenNorm => {
            (model.norm.kind == NormKind::RmsFromOne).then_some(Transform::PlusOne)
        }
        _ => None,
    }
}
