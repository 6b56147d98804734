//! Linear attention: a causal convolution, and then the gated delta rule, a token at a time.

use crynux_protocol::description::{Activation, LinearAttention, Norm, NormKind};

use super::super::linear_attention::{LENGTH_EPSILON, LinearShare};
use super::element::{Element, Floats, narrow};
use super::math;
use super::simd::Simd;
use super::thread_pool::Threads;
use super::views::Grid;

/// One layer, with its weights in float32.
pub struct DeltaRule {
    pub share: LinearShare,
    pub taps: Floats,
    pub time_step_bias: Floats,
    pub decay: Floats,
    pub norm: Floats,
    pub epsilon: f64,
}

impl DeltaRule {
    /// Takes consecutive tokens of one row into its `memory`. Fills the start of each row of
    /// `result`, which has `width` columns.
    pub fn advance<S: Simd, E: Element>(
        &self,
        simd: S,
        threads: &Threads,
        projected: &[f32],
        memory: &mut [f32],
        result: &mut [E],
        width: usize,
    ) {
        let (share, LinearAttention { key_dim, value_dim, .. }) = (self.share, self.share.model);
        let (matrices, history) = memory.split_at_mut(share.values() * key_dim);
        let projected: Vec<_> =
            projected.chunks(projected.len() / (result.len() / width)).collect();
        let mixed = self.convolve(simd, threads, &projected, history);
        let mut heads: Vec<_> = matrices.chunks_mut(key_dim * value_dim).enumerate().collect();
        let result = Grid::new(result, width);
        threads.for_each_mut(&mut heads, |(head, matrix)| {
            let mut read = Floats::zeros(value_dim);
            simd.vectorize(
                #[inline(always)]
                || {
                    for (token, mixed) in mixed.chunks(share.channels()).enumerate() {
                        self.step(simd, *head, (projected[token], mixed), matrix, &mut read);
                        let columns = *head * value_dim..(*head + 1) * value_dim;
                        // SAFETY: each head has columns of its own.
                        narrow(simd, &read, unsafe { result.part(token, columns) });
                    }
                },
            );
        });
    }

    /// Each token's queries and keys, of length 1, and its values.
    fn convolve<S: Simd>(
        &self,
        simd: S,
        threads: &Threads,
        projected: &[&[f32]],
        history: &mut [f32],
    ) -> Floats {
        let (channels, earlier) = (self.share.channels(), history.to_vec());
        let inputs = earlier.chunks(channels).chain(projected.iter().map(|row| &row[..channels]));
        let inputs: Vec<_> = inputs.collect();
        for (kept, input) in history.chunks_mut(channels).zip(&inputs[projected.len()..]) {
            kept.copy_from_slice(input);
        }
        let mut mixed = Floats::zeros(projected.len() * channels);
        threads.for_rows(&mut mixed, channels, |tokens, rows| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for (token, row) in tokens.zip(rows.chunks_mut(channels)) {
                        for (taps, input) in self.taps.chunks(channels).zip(&inputs[token..]) {
                            for (sum, (tap, input)) in row.iter_mut().zip(taps.iter().zip(*input)) {
                                *sum = tap.mul_add(*input, *sum);
                            }
                        }
                        math::activate(Activation::Silu, row);
                        let heads = &mut row[..2 * self.share.keys()];
                        for head in heads.chunks_mut(self.share.model.key_dim) {
                            math::to_unit_length(simd, LENGTH_EPSILON, head);
                        }
                    }
                },
            );
        });
        mixed
    }

    /// Writes a token to a head's `[key_dim, value_dim]` matrix, and reads the head's result.
    #[inline(always)]
    fn step<S: Simd>(
        &self,
        simd: S,
        head: usize,
        (projected, mixed): (&[f32], &[f32]),
        matrix: &mut [f32],
        read: &mut [f32],
    ) {
        let (share, LinearAttention { key_dim, value_dim, .. }) = (self.share, self.share.model);
        let key_head = (head + share.phase) / share.model.values_per_key();
        let [query, key] =
            [0, share.keys()].map(|first| &mixed[first + key_head * key_dim..][..key_dim]);
        let value = &mixed[2 * share.keys() + head * value_dim..][..value_dim];
        let (gates, scalars) = projected[share.channels()..].split_at(share.values());
        let strength = math::sigmoid(scalars[head]);
        let time_step =
            math::softplus(scalars[share.value_heads + head] + self.time_step_bias[head]);
        let kept = math::exp(-math::exp(self.decay[head]) * time_step);

        let mut change = vec![0.0; value_dim];
        for (row, &key) in matrix.chunks_mut(value_dim).zip(key) {
            math::add_scaled(key, row, &mut change);
        }
        for (change, value) in change.iter_mut().zip(value) {
            *change = (value - kept * *change) * strength;
        }
        read.fill(0.0);
        let scale = 1.0 / (key_dim as f32).sqrt();
        for (row, (key, query)) in matrix.chunks_mut(value_dim).zip(key.iter().zip(query)) {
            for (cell, change) in row.iter_mut().zip(&change) {
                *cell = key.mul_add(*change, kept * *cell);
            }
            math::add_scaled(query * scale, row, read);
        }
        math::normalize(
            simd,
            Norm { kind: NormKind::Rms, epsilon: self.epsilon },
            &self.norm,
            read,
        );
        for (read, &gate) in read.iter_mut().zip(&gates[head * value_dim..]) {
            *read *= gate * math::sigmoid(gate);
        }
    }
}
