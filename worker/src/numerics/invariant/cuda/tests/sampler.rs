//! The card's penalties, biases and masks against the CPU's. Draws differ, so decoding is greedy.

use crynux_protocol::job::{LogitOffsets, Token};
use crynux_protocol::mask::TokenMask;

use super::super::super::backend::Draw;
use super::*;
use crate::decoder::TokenConstraints;
use crate::numerics::invariant::backend::RowSpan;
use crate::numerics::invariant::cpu::Cpu;

const VOCAB: usize = 3001;
const ROWS: usize = 3;
/// More distinct tokens than a row's first list of counts holds.
const STEPS: usize = 600;

/// None, a few tokens, or about two thirds of them.
fn mask(row: usize, step: usize) -> Option<TokenMask> {
    let word = |index: usize| ((index + step) as u32).wrapping_mul(0x9e37_79b9) | 0x1111_1111;
    let words = Vec::from_iter((0..VOCAB.div_ceil(32)).map(word));
    let few = TokenMask::Only(vec![(step % 7) as Token, 1500, 3000]);
    [None, Some(few), Some(TokenMask::from_words(&words))][(row + step) % 3].clone()
}

/// Each row's tokens, from spans of `length` positions. Each span is first passed over once.
fn decode<B: Backend>(stage: &Stage, job: &Job, logits: &Tensor, length: usize) -> Vec<Vec<i64>> {
    let mut backend = B::new(stage).unwrap();
    let row = |index| new_row(stage, job, index, backend.state(stage, job).unwrap());
    let (mut rows, mut tokens) = (Vec::from_iter((0..ROWS).map(row)), vec![Vec::new(); ROWS]);
    for first in (0..STEPS).step_by(length) {
        let logits = logits.narrow(1, first as i64, length as i64).reshape([-1, VOCAB as i64]);
        let logits = logits.contiguous().to(stage.device.torch());
        for holds_logits in [true, false] {
            let mut spans = Vec::from_iter(rows.iter_mut().map(|row| {
                let masked =
                    |step| TokenConstraints { mask: mask(row.index, step), ..Default::default() };
                let constraints = (first..first + length).map(masked).collect();
                let draw = if holds_logits { Draw::Skipped } else { Draw::Recorded };
                RowSpan { constraints, draw, ..span(row, first..first + length, 0) }
            }));
            let sampled = backend.sample(stage, &logits, &mut spans).unwrap();
            let sampled = Vec::<i64>::try_from(sampled).unwrap();
            for (all, new) in
                tokens.iter_mut().zip(sampled.chunks(length)).filter(|_| !holds_logits)
            {
                all.extend(new);
            }
        }
    }
    tokens
}

#[test]
#[ignore = "needs a GPU"]
fn offsets_and_masks_choose_the_cpus_tokens() {
    let card = Rig::whole(Kind::BFloat16).stage;
    let mut host = Rig::whole(Kind::BFloat16).stage;
    host.device = crate::device::Device::Cpu { threads: 1 };
    let options = (Kind::Float, tch::Device::Cpu);
    // Some tokens are likely at every step, so that the penalties decide.
    let logits = Tensor::randn([ROWS as i64, STEPS as i64, VOCAB as i64], options)
        + Tensor::randn([VOCAB as i64], options);
    let bias = (0..1400).map(|index| (2 * index + 9, [1.5, f32::NEG_INFINITY][index as usize % 2]));
    let mut seen = Vec::new();
    for (presence_penalty, frequency_penalty, bias, repetition_penalty) in [
        (0.0, 0.0, Vec::new(), None),
        (1.5, 0.0, Vec::new(), None),
        (-0.3, 0.7, Vec::new(), Some(1.2)),
        (0.0, 0.0, bias.clone().collect(), None),
        (2.0, 2.0, bias.collect(), None),
    ] {
        let mut job = Job { rows: ROWS, ..Job::greedy(vec![5], STEPS) };
        job.sampling.offsets = LogitOffsets { presence_penalty, frequency_penalty, bias };
        job.sampling.repetition_penalty = repetition_penalty;
        let expected = decode::<Cpu>(&host, &job, &logits, 1);
        for length in [1, 20] {
            assert_eq!(decode::<Cuda>(&card, &job, &logits, length), expected, "spans of {length}");
        }
        assert!(!seen.contains(&expected), "an option changed nothing");
        seen.push(expected);
    }
}
