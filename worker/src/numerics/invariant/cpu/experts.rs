//! Mixture of experts on the CPU: routing, the experts' matmuls and their weighted sum.

use crynux_protocol::description::Experts;

use super::element::{AlignedFloats, Element, add_to, narrow, widen};
use super::math;
use super::matmul::Matmul;
use super::simd::Simd;
use super::thread_pool::ThreadPool;

/// A pick is one of a token's experts. They are numbered token by token, the likeliest first.
pub struct Routes {
    /// Each expert's picks.
    picks: Vec<Vec<usize>>,
    /// Each pick's weight.
    weights: Vec<f32>,
    /// Each token's weight for the shared expert, if there is one.
    shared_weights: Vec<f32>,
    active: usize,
}

impl Routes {
    /// `logits` are the router's. Of experts that tie, the first is taken.
    pub fn new<S: Simd>(simd: S, experts: Experts, logits: &mut [f32]) -> Self {
        let Experts { count, active, renormalizes, has_shared, .. } = experts;
        let mut picks = vec![Vec::new(); count];
        let (mut weights, mut shared_weights) = (Vec::new(), Vec::new());
        for logits in logits.chunks_mut(count + usize::from(has_shared)) {
            let (scores, shared) = logits.split_at_mut(count);
            let mut chosen = Vec::from_iter(0..count);
            chosen.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            chosen.truncate(active);
            let (_, mut total) = simd.vectorize(
                #[inline(always)]
                || math::unnormalized_softmax(simd, scores),
            );
            if renormalizes {
                total = chosen.iter().map(|&expert| scores[expert]).sum();
            }
            for expert in chosen {
                picks[expert].push(weights.len());
                weights.push(scores[expert] / total);
            }
            shared_weights.extend(shared.iter().map(|&logit| math::sigmoid(logit)));
        }
        Self { picks, weights, shared_weights, active }
    }

    pub fn picks(&self) -> usize {
        self.weights.len()
    }

    /// Fills `result`, which has a row for each pick. `all` has every expert's weights, and an
    /// input for each token or for each pick. An expert takes all its inputs at once.
    pub fn multiply<S: Simd, E: Element>(
        &self,
        simd: S,
        threads: &ThreadPool,
        all: &Matmul<E>,
        result: &mut [E],
    ) {
        let (length, width) = (all.length, result.len() / self.picks());
        let picks_per_input = self.picks() / (all.input.len() / length);
        let (mut input, mut outputs) = (Vec::new(), Vec::new());
        for (expert, picks) in self.picks.iter().enumerate().filter(|(_, picks)| !picks.is_empty())
        {
            input.clear();
            for pick in picks {
                input.extend_from_slice(&all.input[pick / picks_per_input * length..][..length]);
            }
            outputs.resize(picks.len() * width, E::default());
            let weights = all.weights.iter().map(|all| all.expert(expert, self.picks.len()));
            let weights = &Vec::from_iter(weights);
            Matmul { input: &input, weights, ..*all }.compute(simd, threads, &mut outputs);
            for (row, pick) in picks.iter().enumerate() {
                result[pick * width..][..width].copy_from_slice(&outputs[row * width..][..width]);
            }
        }
    }

    /// Fills the start of `row` with a token's weighted sum: its picks in order, then the shared
    /// expert, then the residual. `outputs` has a row for each pick, and `shared` for each token.
    #[inline(always)]
    pub fn combine_experts<S: Simd, E: Element>(
        &self,
        simd: S,
        token: usize,
        (outputs, shared): (&[E], Option<&[E]>),
        residual: Option<&[E]>,
        row: &mut [E],
    ) {
        let columns = outputs.len() / self.picks();
        let picks = token * self.active..(token + 1) * self.active;
        let terms = picks.map(|pick| (self.weights[pick], &outputs[pick * columns..]));
        let shared = shared.map(|shared| (self.shared_weights[token], &shared[token * columns..]));
        let (mut sums, mut wide) = (AlignedFloats::zeros(columns), AlignedFloats::zeros(columns));
        for (weight, term) in terms.chain(shared) {
            widen(simd, &term[..columns], &mut wide);
            math::add_scaled(weight, &wide, &mut sums);
        }
        if let Some(residual) = residual {
            add_to(simd, &residual[..columns], &mut sums);
        }
        narrow(simd, &sums, &mut row[..columns]);
        row[columns..].fill(E::default());
    }
}
