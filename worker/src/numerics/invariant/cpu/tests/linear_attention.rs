//! Tests of linear attention over spans with drafts.

use std::ops::Range;

use crynux_protocol::description::LinearAttention;
use crynux_protocol::job::Job;
use tch::Tensor;

use super::super::super::linear_attention::LinearAttentionShard;
use super::super::element::{AlignedFloats, elements, elements_mut};
use super::super::input::Span;
use super::super::linear_attention::{DeltaRule, UnconfirmedInputs};
use super::super::thread_pool::ThreadPool;
use super::support::*;

const MODEL: LinearAttention = LinearAttention {
    key_heads: 2,
    value_heads: 4,
    key_dim: 8,
    value_dim: 12,
    taps: 4,
    joins_inputs: false,
    joins_beta: false,
};
const SHARD: LinearAttentionShard =
    LinearAttentionShard { model: MODEL, key_heads: 2, value_heads: 4, group_offset: 0 };

struct Row {
    state: Tensor,
    unconfirmed: UnconfirmedInputs,
}

impl Row {
    fn new() -> Self {
        Self { state: noise::<f32>(1, &[SHARD.state_size()]), unconfirmed: Default::default() }
    }

    /// The outputs of the `right` positions, of a span that has `wrong` drafts after them.
    fn run(&mut self, right: Range<usize>, wrong: Option<usize>) -> Tensor {
        let floats = |seed, size| AlignedFloats::copy_of(elements(&noise::<f32>(seed, &[size])));
        let rule = DeltaRule {
            shard: SHARD,
            conv_weight: floats(2, MODEL.taps * SHARD.channels()),
            dt_bias: floats(3, SHARD.value_heads),
            a_log: floats(4, SHARD.value_heads),
            norm: floats(5, MODEL.value_dim),
            epsilon: 1e-6,
        };
        let positions = right.start..right.end + wrong.unwrap_or(0);
        let width = SHARD.channels() + SHARD.values() + 2 * SHARD.value_heads;
        let seed = |position| if position < right.end { 100 + position } else { 200 + position };
        let projected = positions.clone().map(|it| noise::<f32>(seed(it), &[width]));
        let projected = Tensor::cat(&Vec::from_iter(projected), 0);
        let mut result = unwritten::<f32>(&[positions.len(), SHARD.values()]);
        let span = Span {
            positions,
            job: &Job::greedy(vec![0], 1),
            blocks: &Default::default(),
            recurrent_state: None,
            has_drafts: wrong.is_some(),
            unconfirmed: Some(&self.unconfirmed),
        };
        let (threads, projected) = (ThreadPool::new(2).unwrap(), elements(&projected));
        let (state, rows) = (elements_mut(&mut self.state), elements_mut::<f32>(&mut result));
        with_best_simd!(|simd| rule.run_span(simd, &threads, (&span, 0), projected, state, rows));
        cut(&result, 0, &(0..right.len()))
    }
}

#[test]
fn spans_with_drafts_give_the_outputs_and_the_state_of_plain_steps() {
    let (mut plain, mut drafted) = (Row::new(), Row::new());
    for (right, wrong) in [
        (0..3, Some(2)),
        (3..4, Some(15)),
        (4..20, Some(0)),
        (20..21, None),
        (21..23, Some(1)),
        (23..26, None),
    ] {
        let steps = Vec::from_iter(right.clone().map(|it| plain.run(it..it + 1, None)));
        assert_same_bits(&drafted.run(right, wrong), &Tensor::cat(&steps, 0));
        if wrong.is_none() {
            assert_same_bits(&drafted.state, &plain.state);
        }
    }
}
