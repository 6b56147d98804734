//! Weighted text as sums of encodings.
//!
//! A weight scales a token's distance from the empty prompt's encoding. A fragment that weighs
//! less than 1 also blends in the encoding in which it is masked.

use std::f64::consts::FRAC_PI_2;
use std::ops::Range;

use crynux_protocol::diffusion::{Chunk, Term};
use crynux_protocol::job::Token;

use super::syntax::Part;
use super::tokenizer::Clip;
use super::{Flaw, MAX_CHUNKS};

/// Keeps the share of a masked encoding finite.
const LEAST_WEIGHT: f64 = 1e-5;

/// Framed chunks end to end, with each position's weight.
#[derive(Default)]
struct Layout {
    tokens: Vec<Token>,
    weights: Vec<f64>,
}

/// Positions to mask, and that encoding's share beside the 1 of the plain one.
struct Fade {
    span: Range<usize>,
    share: f64,
}

pub fn empty_chunk(clip: &Clip) -> Chunk {
    vec![Term { tokens: clip.frame(&[]), mask: None, factors: vec![1.0; clip.positions] }]
}

pub fn chunks(clip: &Clip, part: &Part) -> Result<Vec<Chunk>, Flaw> {
    let encoded = part.fragments.iter().map(|each| Ok((clip.encode(&each.text)?, each.weight)));
    let fragments = encoded.collect::<tokenizers::Result<Vec<_>>>().map_err(Flaw::Tokenizer)?;
    let layout = lay_out(clip, &fragments)?;
    let fades = fades(clip, &layout.tokens, &fragments).ok_or(Flaw::Markers)?;
    let starts = (0..layout.tokens.len()).step_by(clip.positions);
    let chunks: Vec<_> =
        starts.map(|start| sum(clip, &layout, start, &fades, part.weight)).collect();
    let mut factors = chunks.iter().flatten().flat_map(|term| &term.factors);
    if factors.all(|factor| factor.is_finite()) { Ok(chunks) } else { Err(Flaw::Weight) }
}

/// Cuts after the last sentence that fits, or else phrase, or else word.
fn lay_out(clip: &Clip, fragments: &[(Vec<Token>, f64)]) -> Result<Layout, Flaw> {
    let (tokens, weights): (Vec<Token>, Vec<f64>) = (fragments.iter())
        .flat_map(|(tokens, weight)| tokens.iter().map(move |&token| (token, *weight)))
        .unzip();
    let mut layout = Layout::default();
    let mut start = 0;
    for _ in 0..MAX_CHUNKS {
        let ends = start + 1..=start + clip.room();
        let end = match tokens.get(*ends.end()) {
            Some(_) => ends.max_by_key(|&end| clip.pause_after(tokens[end - 1])),
            None => None,
        };
        let end = end.unwrap_or(tokens.len());
        layout.tokens.extend(clip.frame(&tokens[start..end]));
        layout.weights.push(1.0);
        layout.weights.extend(&weights[start..end]);
        layout.weights.resize(layout.tokens.len(), 1.0);
        if end == tokens.len() {
            return Ok(layout);
        }
        start = end;
    }
    Err(Flaw::Chunks)
}

/// compel looks for each fragment's tokens, and so may find a `!` in SDXL's padding.
fn fades(clip: &Clip, laid: &[Token], fragments: &[(Vec<Token>, f64)]) -> Option<Vec<Fade>> {
    let markers = [clip.start, clip.end, clip.pad];
    let mut fades = Vec::new();
    let mut end = 0;
    for (tokens, weight) in fragments {
        let Some(first) = tokens.first() else { continue };
        let start = end + laid[end..].iter().position(|token| token == first)?;
        end = start;
        for wanted in tokens {
            end += laid[end..].iter().position(|at| at == wanted || !markers.contains(at))? + 1;
            if laid[end - 1] != *wanted {
                return None;
            }
        }
        if *weight < 1.0 {
            let share = ((1.0 - weight.max(LEAST_WEIGHT)) * FRAC_PI_2).tan();
            fades.push(Fade { span: start..end, share });
        }
    }
    Some(fades)
}

/// A mask that lies in other chunks leaves this one plain, and costs it no encoding.
fn sum(clip: &Clip, layout: &Layout, start: usize, fades: &[Fade], scale: f64) -> Chunk {
    let whole = start..start + clip.positions;
    let maskable = whole.start + 1..whole.end - 1;
    let weights = layout.weights[whole.clone()].iter().map(|weight| weight * scale);
    let total = 1.0 + fades.iter().map(|fade| fade.share).sum::<f64>();
    let term = |mask, share: f64| Term {
        tokens: layout.tokens[whole.clone()].to_vec(),
        mask,
        factors: weights.clone().map(|weight| (weight * share / total) as f32).collect(),
    };

    let mut terms = Vec::new();
    let mut plain_share = 1.0;
    for Fade { span, share } in fades {
        let hidden = span.start.max(maskable.start)..span.end.min(maskable.end);
        if hidden.is_empty() {
            plain_share += share;
        } else {
            terms.push(term(Some(whole.clone().map(|at| !hidden.contains(&at)).collect()), *share));
        }
    }
    terms.push(term(None, plain_share));
    if weights.clone().any(|weight| weight != 1.0) {
        let factors = weights.clone().map(|weight| (1.0 - weight) as f32).collect();
        terms.push(Term { tokens: clip.frame(&[]), mask: None, factors });
    }
    terms
}
