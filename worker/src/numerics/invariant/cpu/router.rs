//! Chooses a token's experts, and their weights.

use crynux_protocol::description::{ExpertGroups, Experts, Scores};

use super::math;
use super::simd::Simd;

/// Keeps sigmoid scores that are all 0 from being divided by 0.
const LEAST_TOTAL: f32 = 1e-20;

pub struct Router<'a> {
    pub experts: Experts,
    pub logit_factor: f32,
    pub choice_bias: Option<&'a [f32]>,
    pub expert_scales: Option<&'a [f32]>,
}

impl Router<'_> {
    /// Gives the best first, and of experts that tie the first. It overwrites `logits`.
    pub fn route<S: Simd>(&self, simd: S, logits: &mut [f32]) -> Vec<(usize, f32)> {
        let Experts { active, router, .. } = self.experts;
        logits.iter_mut().for_each(|logit| *logit *= self.logit_factor);
        let (mut choices, scores) = (logits.to_vec(), logits);
        let mut total = match router.scores {
            Scores::Sigmoid => {
                scores.iter_mut().for_each(|score| *score = math::sigmoid(*score));
                1.0
            }
            Scores::Softmax | Scores::SoftmaxOfPicks => simd.vectorize(
                #[inline(always)]
                || math::unnormalized_softmax(simd, scores).1,
            ),
        };
        // Otherwise the logits have the same order, and fewer ties.
        if self.choice_bias.is_some() || router.groups.is_some() {
            let bias = |expert: usize| self.choice_bias.map_or(0.0, |all| all[expert]);
            choices = scores.iter().zip(0..).map(|(score, it)| score / total + bias(it)).collect();
        }
        if let Some(groups) = router.groups {
            keep_best_groups(groups, &mut choices);
        }
        let chosen = best(&choices, active);
        if router.has_normalized_weights() {
            total = chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + LEAST_TOTAL;
        }
        let weight = |expert: usize| {
            let scale = self.expert_scales.map_or(1.0, |all| all[expert]);
            scores[expert] / total * router.factor as f32 * scale
        };
        chosen.into_iter().map(|expert| (expert, weight(expert))).collect()
    }
}

/// The indices of the `count` largest, from the largest down.
fn best(values: &[f32], count: usize) -> Vec<usize> {
    let mut indices = Vec::from_iter(0..values.len());
    indices.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    indices.truncate(count);
    indices
}

fn keep_best_groups(groups: ExpertGroups, choices: &mut [f32]) {
    let size = choices.len() / groups.count;
    let best_two = |group: &[f32]| best(group, 2).into_iter().map(|it| group[it]).sum();
    let kept = best(&Vec::from_iter(choices.chunks(size).map(best_two)), groups.active);
    for (_, group) in choices.chunks_mut(size).enumerate().filter(|it| !kept.contains(&it.0)) {
        group.fill(f32::NEG_INFINITY);
    }
}
