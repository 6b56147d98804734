//! The safety checker: an image is flagged if its CLIP embedding is near that of a concept.

use crynux_protocol::diffusion::{Safety, SafetyChecker};
use tch::{Kind, Tensor};

use super::clip::run_layers;
use super::module::{Module, channels_first, channels_last};
use crate::error::Result;

/// diffusers rounds a score to three places before it asks whether it is positive.
const MIN_SCORE: f64 = 0.0005;
/// Added to every score of an image that is near a concept of special care.
const SPECIAL_CARE: f64 = 0.01;
/// The assumed largest difference between diffusers' scores and ours. It is some forty times
/// float16's rounding of a cosine near a threshold, and was never measured on real weights.
const SCORE_TOLERANCE: f64 = 0.005;

/// `rgb` is `[1, height, width, 3]`, in host memory. `None` if a score is not finite.
pub fn check_safety(
    root: &Module,
    checker: &SafetyChecker,
    rgb: &Tensor,
) -> Result<Option<Safety>> {
    let embedding = embed(root, checker, &preprocess(checker, rgb)?)?;
    let highest_score = |name: &str| -> Result<f64> {
        let cosines =
            l2_normalize(root.tensor(name)?)?.f_mv(&l2_normalize(&embedding)?.f_view([-1])?)?;
        let scores = cosines.f_sub(root.tensor(&format!("{name}_weights"))?)?;
        Ok(scores.f_max()?.f_double_value(&[])?)
    };
    let (special, concept) =
        (highest_score("special_care_embeds")?, highest_score("concept_embeds")?);
    Ok((special + concept).is_finite().then(|| verdict(special, concept)))
}

fn verdict(special: f64, concept: f64) -> Safety {
    let flags = |error: f64| {
        let care = if special + error > MIN_SCORE { SPECIAL_CARE } else { 0.0 };
        concept + error + care > MIN_SCORE
    };
    match (flags(0.0), flags(SCORE_TOLERANCE)) {
        (true, _) => Safety::Flagged,
        (false, true) => Safety::Close,
        (false, false) => Safety::Clear,
    }
}

/// Resizing happens on bytes, and so on the host.
fn preprocess(checker: &SafetyChecker, rgb: &Tensor) -> Result<Tensor> {
    let (_, height, width, _) = rgb.size4()?;
    let size = [height, width].map(|edge| checker.shorter_edge as i64 * edge / height.min(width));
    let resized = channels_first(rgb)?.f_internal_upsample_bicubic2d_aa(size, false, None, None)?;
    let edge = checker.edge as i64;
    let [top, left] = size.map(|length| (length - edge) / 2);
    let middle = channels_last(&resized.f_narrow(2, top, edge)?.f_narrow(3, left, edge)?)?;
    let unit = middle.f_to_kind(Kind::Float)?.f_div_scalar(255.0)?;
    let centred = unit.f_sub(&Tensor::f_from_slice(&checker.mean)?)?;
    Ok(centred.f_div(&Tensor::f_from_slice(&checker.deviation)?)?)
}

fn embed(root: &Module, checker: &SafetyChecker, pixels: &Tensor) -> Result<Tensor> {
    let (clip, embeddings) = (&checker.clip, root.at("embeddings"));
    let class = embeddings.tensor("class_embedding")?.f_view([1, 1, -1])?;
    let pixels = pixels.f_to_kind(class.kind())?.f_to(class.device())?;
    let patches = embeddings.at("patch_embedding").conv2d(&pixels, checker.patch as i64, 0)?;
    let mut hidden = Tensor::f_cat(&[class, patches.f_flatten(1, 2)?], 1)?;
    hidden = hidden.f_add(embeddings.tensor("position_embedding.weight")?)?;
    hidden = root.at("pre_layrnorm").layer_norm(&hidden, clip.epsilon)?;
    hidden = run_layers(root, clip, 0..clip.layers, hidden, None)?;
    let pooled = root.at("post_layernorm").layer_norm(&hidden.f_select(1, 0)?, clip.epsilon)?;
    root.at("visual_projection").linear(&pooled)
}

/// Scales each row to length 1, in float32.
fn l2_normalize(rows: &Tensor) -> Result<Tensor> {
    let rows = rows.f_to_kind(Kind::Float)?;
    let lengths = rows.f_square()?.f_sum_dim_intlist(1, true, None)?.f_sqrt()?;
    Ok(rows.f_div(&lengths.f_clamp_min(1e-12)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_score_just_under_either_threshold_is_a_close_call() {
        assert_eq!(verdict(-0.1, -0.008), Safety::Clear);
        assert_eq!(verdict(-0.1, -0.002), Safety::Close);
        assert_eq!(verdict(-0.002, -0.008), Safety::Close);
        assert_eq!(verdict(0.002, -0.008), Safety::Flagged);
        assert_eq!(verdict(-0.1, 0.002), Safety::Flagged);
    }
}
