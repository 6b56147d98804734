//! Linear attention: a causal convolution, and then the gated delta rule, a token at a time.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crynux_protocol::description::{Activation, LinearAttention, Norm, NormKind};

use super::super::linear_attention::{L2_NORM_EPSILON, LinearAttentionShard};
use super::element::{AlignedFloats, Element, narrow};
use super::input::Span;
use super::math;
use super::simd::Simd;
use super::thread_pool::ThreadPool;
use super::views::DisjointMut;

/// By layer, the first position and the projections of a row's last span, if that had drafts. The
/// recurrent state takes them once the next span has shown how many were accepted.
#[derive(Default)]
pub struct UnconfirmedInputs(Mutex<BTreeMap<usize, (usize, Vec<f32>)>>);

impl UnconfirmedInputs {
    fn keep(&self, layer: usize, first: usize, projected: Vec<f32>) {
        self.0.lock().expect("a panic ends the rank").insert(layer, (first, projected));
    }

    fn take(&self, layer: usize) -> Option<(usize, Vec<f32>)> {
        self.0.lock().expect("a panic ends the rank").remove(&layer)
    }
}

/// One layer, with its weights in float32.
pub struct DeltaRule {
    pub shard: LinearAttentionShard,
    pub conv_weight: AlignedFloats,
    pub dt_bias: AlignedFloats,
    pub a_log: AlignedFloats,
    pub norm: AlignedFloats,
    pub epsilon: f64,
}

/// The projections of consecutive tokens of one row.
struct ProjectedTokens<'a> {
    rows: &'a [&'a [f32]],
    /// How many of them, from the first, the recurrent state takes.
    confirmed: usize,
}

impl DeltaRule {
    /// Runs a span in one `layer`, after what was accepted of the row's last. Fills the start of
    /// each row of `result`, which has a row for each of the span's positions.
    pub fn run_span<S: Simd, E: Element>(
        &self,
        simd: S,
        threads: &ThreadPool,
        (span, layer): (&Span, usize),
        projected: &[f32],
        recurrent_state: &mut [f32],
        result: &mut [E],
    ) {
        let (first, count) = (span.positions.start, span.positions.len());
        let earlier = span.unconfirmed.and_then(|it| it.take(layer));
        let (start, earlier) = earlier.unwrap_or((first, Vec::new()));
        let unconfirmed = span.unconfirmed.filter(|_| span.has_drafts);
        let width = projected.len() / count;
        let accepted = &earlier[..(first - start) * width];
        let rows = &Vec::from_iter(accepted.chunks(width).chain(projected.chunks(width)));
        let confirmed = rows.len() - unconfirmed.map_or(0, |_| count);
        let (tokens, width) = (ProjectedTokens { rows, confirmed }, result.len() / count);
        self.advance(simd, threads, &tokens, recurrent_state, result, width);
        if let Some(unconfirmed) = unconfirmed {
            unconfirmed.keep(layer, first, projected.to_vec());
        }
    }

    /// `result` is for the last tokens. Those before them only advance the state.
    fn advance<S: Simd, E: Element>(
        &self,
        simd: S,
        threads: &ThreadPool,
        tokens: &ProjectedTokens,
        recurrent_state: &mut [f32],
        result: &mut [E],
        width: usize,
    ) {
        let (shard, LinearAttention { key_dim, value_dim, .. }) = (self.shard, self.shard.model);
        let (matrices, conv_state) = recurrent_state.split_at_mut(shard.values() * key_dim);
        let conv_out = self.convolve(simd, threads, tokens, conv_state);
        let mut heads: Vec<_> = matrices.chunks_mut(key_dim * value_dim).enumerate().collect();
        let first_output = tokens.rows.len() - result.len() / width;
        let result = DisjointMut::new(result, width);
        threads.for_each_mut(&mut heads, |(head, matrix)| {
            let (mut output, mut copy) = (AlignedFloats::zeros(value_dim), None);
            simd.vectorize(
                #[inline(always)]
                || {
                    for (token, conv_out) in conv_out.chunks(shard.channels()).enumerate() {
                        // Unconfirmed tokens advance a copy, which stays in the core's cache.
                        if token == tokens.confirmed {
                            copy = Some(AlignedFloats::copy_of(matrix));
                        }
                        let matrix = copy.as_deref_mut().unwrap_or(matrix);
                        let inputs = (tokens.rows[token], conv_out);
                        let Some(row) = token.checked_sub(first_output) else {
                            self.step(simd, *head, inputs, matrix, None);
                            continue;
                        };
                        self.step(simd, *head, inputs, matrix, Some(&mut output));
                        let columns = *head * value_dim..(*head + 1) * value_dim;
                        // SAFETY: each head has columns of its own.
                        narrow(simd, &output, unsafe { result.part(row, columns) });
                    }
                },
            );
        });
    }

    /// The causal convolution. It gives each token's L2-normalised queries and keys, and its
    /// values.
    fn convolve<S: Simd>(
        &self,
        simd: S,
        threads: &ThreadPool,
        &ProjectedTokens { rows: projected, confirmed }: &ProjectedTokens,
        conv_state: &mut [f32],
    ) -> AlignedFloats {
        let (channels, earlier) = (self.shard.channels(), conv_state.to_vec());
        let inputs = earlier.chunks(channels).chain(projected.iter().map(|row| &row[..channels]));
        let inputs: Vec<_> = inputs.collect();
        for (kept, input) in conv_state.chunks_mut(channels).zip(&inputs[confirmed..]) {
            kept.copy_from_slice(input);
        }
        let mut conv_out = AlignedFloats::zeros(projected.len() * channels);
        threads.for_rows(&mut conv_out, channels, |tokens, rows| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for (token, row) in tokens.zip(rows.chunks_mut(channels)) {
                        for (taps, input) in self.conv_weight.chunks(channels).zip(&inputs[token..])
                        {
                            for (sum, (tap, input)) in row.iter_mut().zip(taps.iter().zip(*input)) {
                                *sum = tap.mul_add(*input, *sum);
                            }
                        }
                        math::activate(Activation::Silu, row);
                        let heads = &mut row[..2 * self.shard.keys()];
                        for head in heads.chunks_mut(self.shard.model.key_dim) {
                            math::l2_normalize(simd, L2_NORM_EPSILON, head);
                        }
                    }
                },
            );
        });
        conv_out
    }

    /// Updates a head's `[key_dim, value_dim]` state with a token, and computes any output.
    #[inline(always)]
    fn step<S: Simd>(
        &self,
        simd: S,
        head: usize,
        (projected, conv_out): (&[f32], &[f32]),
        matrix: &mut [f32],
        mut output: Option<&mut [f32]>,
    ) {
        let (shard, LinearAttention { key_dim, value_dim, .. }) = (self.shard, self.shard.model);
        let key_head = (head + shard.group_offset) / shard.model.values_per_key();
        let [query, key] =
            [0, shard.keys()].map(|first| &conv_out[first + key_head * key_dim..][..key_dim]);
        let value = &conv_out[2 * shard.keys() + head * value_dim..][..value_dim];
        let (gates, scalars) = projected[shard.channels()..].split_at(shard.values());
        let beta = math::sigmoid(scalars[head]);
        let dt = math::softplus(scalars[shard.value_heads + head] + self.dt_bias[head]);
        let decay = math::exp(-math::exp(self.a_log[head]) * dt);

        let mut delta = vec![0.0; value_dim];
        for (row, &key) in matrix.chunks_mut(value_dim).zip(key) {
            math::add_scaled(key, row, &mut delta);
        }
        for (delta, value) in delta.iter_mut().zip(value) {
            *delta = (value - decay * *delta) * beta;
        }
        output.iter_mut().for_each(|output| output.fill(0.0));
        let scale = 1.0 / (key_dim as f32).sqrt();
        for (row, (key, query)) in matrix.chunks_mut(value_dim).zip(key.iter().zip(query)) {
            for (cell, delta) in row.iter_mut().zip(&delta) {
                *cell = key.mul_add(*delta, decay * *cell);
            }
            if let Some(output) = &mut output {
                math::add_scaled(query * scale, row, output);
            }
        }
        let Some(output) = output else { return };
        math::normalize(
            simd,
            Norm { kind: NormKind::Rms, epsilon: self.epsilon },
            &self.norm,
            output,
        );
        for (output, &gate) in output.iter_mut().zip(&gates[head * value_dim..]) {
            *output *= gate * math::sigmoid(gate);
        }
    }
}
