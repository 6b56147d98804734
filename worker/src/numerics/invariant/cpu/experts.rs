//! Mixture of experts on the CPU: the experts' matmuls and their weighted sum.

use super::element::{AlignedFloats, Element, add_to, narrow, widen};
use super::math;
use super::matmul::Matmul;
use super::router::Router;
use super::simd::Simd;
use super::thread_pool::ThreadPool;
use super::weights::nth_part;

/// A pick is one of a token's experts. They are numbered token by token, the likeliest first.
pub struct Routes {
    /// Each expert's picks.
    picks: Vec<Vec<usize>>,
    /// Each pick's weight.
    weights: Vec<f32>,
    /// Each token's weight for the shared expert, if it has a gate.
    shared_weights: Vec<f32>,
    active: usize,
}

impl Routes {
    /// `logits` has the router's for each of `tokens`.
    pub fn new<S: Simd>(simd: S, router: &Router, tokens: usize, logits: &mut [f32]) -> Self {
        let mut picks = vec![Vec::new(); router.experts.count];
        let (mut weights, mut shared_weights) = (Vec::new(), Vec::new());
        for logits in logits.chunks_mut(logits.len() / tokens) {
            let (scores, shared) = logits.split_at_mut(picks.len());
            for (expert, weight) in router.route(simd, scores) {
                picks[expert].push(weights.len());
                weights.push(weight);
            }
            shared_weights.extend(shared.iter().map(|&logit| math::sigmoid(logit)));
        }
        Self { picks, weights, shared_weights, active: router.experts.active }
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
            let bias = all.bias.map(|all| nth_part(all, expert, self.picks.len()));
            Matmul { input: &input, weights, bias, ..*all }.compute(simd, threads, &mut outputs);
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
        let shared_weight = self.shared_weights.get(token).copied().unwrap_or(1.0);
        let shared = shared.map(|shared| (shared_weight, &shared[token * columns..]));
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
