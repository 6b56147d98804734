//! The filters before a draw, as libtorch's operations on any device.

use crynux_protocol::job::SamplingFilters;
use tch::Tensor;

use super::FILTERED;
use crate::error::Result;

/// Each filter leaves at least `min_keep` tokens.
pub fn filter(mut scores: Tensor, draw: &SamplingFilters, min_keep: i64) -> Result<Tensor> {
    // In full, so that a new filter cannot be left out.
    let SamplingFilters { temperature, top_k, top_p, min_p, typical_p } = *draw;
    if let Some(temperature) = temperature {
        scores = scores.f_div_scalar(temperature)?;
    }
    if let Some(k) = top_k {
        let k = (k as i64).max(min_keep).min(scores.size2()?.1);
        let smallest_kept = scores.f_topk(k, -1, true, true)?.0.f_narrow(1, k - 1, 1)?;
        scores = scores.f_masked_fill(&scores.f_lt_tensor(&smallest_kept)?, FILTERED)?;
    }
    if let Some(p) = top_p {
        scores = scores.f_masked_fill(&outside_top_p(&scores, p, min_keep)?, FILTERED)?;
    }
    if let Some(p) = min_p {
        let probabilities = scores.f_softmax(-1, None)?;
        let floor = probabilities.f_amax(-1, true)?.f_mul_scalar(p)?;
        let mut unlikely = probabilities.f_lt_tensor(&floor)?;
        if min_keep > 1 {
            let top = probabilities.f_topk(min_keep, -1, true, true)?.1;
            let _ = unlikely.f_scatter_value_(1, &top, 0)?;
        }
        scores = scores.f_masked_fill(&unlikely, FILTERED)?;
    }
    if let Some(p) = typical_p {
        scores = scores.f_masked_fill(&atypical(&scores, p, min_keep)?, FILTERED)?;
    }
    Ok(scores)
}

fn outside_top_p(scores: &Tensor, p: f64, min_keep: i64) -> Result<Tensor> {
    let (ascending, order) = scores.f_sort(-1, false)?;
    let outside = ascending.f_softmax(-1, None)?.f_cumsum(-1, None)?.f_le(1.0 - p)?;
    let _ = outside.f_narrow(1, -min_keep, min_keep)?.f_fill_(0)?;
    // In deterministic mode, scattering a tensor sorts again and waits for the card. So a constant
    // marks the tokens that stay, and the others name the likeliest one.
    let kept = order.f_narrow(1, -1, 1)?.f_where_self(&outside, &order)?;
    Ok(outside.f_ones_like()?.f_scatter_value_(1, &kept, 0)?)
}

fn atypical(scores: &Tensor, p: f64, min_keep: i64) -> Result<Tensor> {
    let log_p = scores.f_log_softmax(-1, None)?;
    let entropy = log_p.f_mul(&log_p.f_exp()?)?.f_nansum(-1, true, None)?.f_neg()?;
    let distance = log_p.f_neg()?.f_sub(&entropy)?.f_abs()?;
    let (nearest_first, order) = distance.f_sort(-1, false)?;
    let mass = scores.f_gather(-1, &order, false)?.f_softmax(-1, None)?.f_cumsum(-1, None)?;
    let cut = mass.f_lt(p)?.f_sum_dim_intlist(1, true, None)?.f_clamp_max(scores.size2()?.1 - 1)?;
    let mut too_far = distance.f_gt_tensor(&nearest_first.f_gather(1, &cut, false)?)?;
    if min_keep > 1 {
        let _ = too_far.f_scatter_value_(1, &order.f_narrow(1, 0, min_keep)?, 0)?;
    }
    Ok(too_far)
}
