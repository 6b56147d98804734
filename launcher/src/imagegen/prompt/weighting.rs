//! Expresses a weighted prompt as weighted sums of text encoder outputs.
//!
//! A weight scales a token's distance from the empty prompt's encoding. A fragment that weighs
//! less than 1 also blends in the encoding in which it is masked.

use std::f64::consts::FRAC_PI_2;
use std::ops::Range;

use crynux_protocol::diffusion::{Chunk, Term};
use crynux_protocol::job::Token;

use super::syntax::Subprompt;
use super::tokenizer::ClipTokenizer;
use super::{InvalidPrompt, MAX_CHUNKS};

/// Keeps the blend weight of a masked encoding finite.
const MIN_WEIGHT: f64 = 1e-5;

/// Padded chunks end to end, with each position's weight.
#[derive(Default)]
struct ChunkedTokens {
    tokens: Vec<Token>,
    weights: Vec<f64>,
}

/// A fragment with a weight below 1: the positions to mask, and the masked encoding's weight
/// relative to the unmasked one.
struct Downweight {
    span: Range<usize>,
    blend_weight: f64,
}

pub fn empty_chunk(clip: &ClipTokenizer) -> Chunk {
    vec![Term {
        tokens: clip.pad_with_bos_eos(&[]),
        mask: None,
        factors: vec![1.0; clip.positions],
    }]
}

pub fn chunks(clip: &ClipTokenizer, part: &Subprompt) -> Result<Vec<Chunk>, InvalidPrompt> {
    let encoded = part.fragments.iter().map(|each| Ok((clip.encode(&each.text)?, each.weight)));
    let fragments =
        encoded.collect::<tokenizers::Result<Vec<_>>>().map_err(InvalidPrompt::Tokenizer)?;
    let chunked = split_into_chunks(clip, &fragments)?;
    let downweights =
        downweights(clip, &chunked.tokens, &fragments).ok_or(InvalidPrompt::AmbiguousPadding)?;
    let starts = (0..chunked.tokens.len()).step_by(clip.positions);
    let chunks: Vec<_> =
        starts.map(|start| chunk_terms(clip, &chunked, start, &downweights, part.weight)).collect();
    let mut factors = chunks.iter().flatten().flat_map(|term| &term.factors);
    if factors.all(|factor| factor.is_finite()) {
        Ok(chunks)
    } else {
        Err(InvalidPrompt::WeightTooLarge)
    }
}

/// Splits after the last sentence that fits, or else phrase, or else word.
fn split_into_chunks(
    clip: &ClipTokenizer,
    fragments: &[(Vec<Token>, f64)],
) -> Result<ChunkedTokens, InvalidPrompt> {
    let (tokens, weights): (Vec<Token>, Vec<f64>) = (fragments.iter())
        .flat_map(|(tokens, weight)| tokens.iter().map(move |&token| (token, *weight)))
        .unzip();
    let mut chunked = ChunkedTokens::default();
    let mut start = 0;
    for _ in 0..MAX_CHUNKS {
        let ends = start + 1..=start + clip.capacity();
        let end = match tokens.get(*ends.end()) {
            Some(_) => ends.max_by_key(|&end| clip.boundary_after(tokens[end - 1])),
            None => None,
        };
        let end = end.unwrap_or(tokens.len());
        chunked.tokens.extend(clip.pad_with_bos_eos(&tokens[start..end]));
        chunked.weights.push(1.0);
        chunked.weights.extend(&weights[start..end]);
        chunked.weights.resize(chunked.tokens.len(), 1.0);
        if end == tokens.len() {
            return Ok(chunked);
        }
        start = end;
    }
    Err(InvalidPrompt::TooManyChunks)
}

/// compel looks for each fragment's tokens, and so may find a `!` in SDXL's padding.
fn downweights(
    clip: &ClipTokenizer,
    padded: &[Token],
    fragments: &[(Vec<Token>, f64)],
) -> Option<Vec<Downweight>> {
    let special = [clip.bos, clip.eos, clip.pad];
    let mut downweights = Vec::new();
    let mut end = 0;
    for (tokens, weight) in fragments {
        let Some(first) = tokens.first() else { continue };
        let start = end + padded[end..].iter().position(|token| token == first)?;
        end = start;
        for expected in tokens {
            end += padded[end..].iter().position(|at| at == expected || !special.contains(at))? + 1;
            if padded[end - 1] != *expected {
                return None;
            }
        }
        if *weight < 1.0 {
            let blend_weight = ((1.0 - weight.max(MIN_WEIGHT)) * FRAC_PI_2).tan();
            downweights.push(Downweight { span: start..end, blend_weight });
        }
    }
    Some(downweights)
}

/// One chunk's terms. A mask that lies in other chunks leaves this one unmasked, and costs no extra
/// encoding.
fn chunk_terms(
    clip: &ClipTokenizer,
    chunked: &ChunkedTokens,
    start: usize,
    downweights: &[Downweight],
    scale: f64,
) -> Chunk {
    let whole = start..start + clip.positions;
    let maskable = whole.start + 1..whole.end - 1;
    let weights = chunked.weights[whole.clone()].iter().map(|weight| weight * scale);
    let total = 1.0 + downweights.iter().map(|downweight| downweight.blend_weight).sum::<f64>();
    let term = |mask, blend_weight: f64| Term {
        tokens: chunked.tokens[whole.clone()].to_vec(),
        mask,
        factors: weights.clone().map(|weight| (weight * blend_weight / total) as f32).collect(),
    };

    let mut terms = Vec::new();
    let mut plain_weight = 1.0;
    for Downweight { span, blend_weight } in downweights {
        let hidden = span.start.max(maskable.start)..span.end.min(maskable.end);
        if hidden.is_empty() {
            plain_weight += blend_weight;
        } else {
            terms.push(term(
                Some(whole.clone().map(|at| !hidden.contains(&at)).collect()),
                *blend_weight,
            ));
        }
    }
    terms.push(term(None, plain_weight));
    if weights.clone().any(|weight| weight != 1.0) {
        let factors = weights.clone().map(|weight| (1.0 - weight) as f32).collect();
        terms.push(Term { tokens: clip.pad_with_bos_eos(&[]), mask: None, factors });
    }
    terms
}
