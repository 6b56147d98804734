//! Spans with drafts against plain steps, whose bits they must have.

use std::ops::Range;

use crynux_protocol::job::{LogitOffsets, Token};

use super::models::{mixed, mixer_widths, modern, uneven};
use super::*;
use crate::numerics::invariant::backend::{Draw, RowSpan};

/// Each span's length, and how many of its positions stand. A length of 1 is a plain step.
const SPANS: [[usize; 2]; 9] =
    [[8, 8], [16, 3], [2, 1], [1, 1], [5, 2], [16, 16], [7, 1], [3, 3], [12, 11]];

/// The spans that take a row through `positions`, with how many positions of each stand.
fn spans(positions: Range<usize>, skipped: usize) -> Vec<(Range<usize>, usize)> {
    let (mut all, mut next) = (Vec::new(), positions.start);
    for &[length, kept] in SPANS.iter().cycle().skip(skipped) {
        let length = length.min(positions.end - next);
        if length == 0 {
            break;
        }
        all.push((next..next + length, kept.min(length)));
        next += kept.min(length);
    }
    all
}

#[test]
#[ignore = "needs a GPU"]
fn drafts_and_trials_change_no_token() {
    const STEPS: usize = 400;
    let mut rig = Rig::whole(Kind::BFloat16);
    let options = (Kind::Float, rig.stage.device.torch());
    // A few tokens are likely at every step, so that they recur within a span.
    let logits = Tensor::randn([STEPS as i64, 3001], options) + Tensor::randn([3001], options) * 6;
    let sampled = Some(SamplingFilters { top_k: Some(20), ..Default::default() });
    let mut seen = Vec::new();
    for (draw, repetition_penalty, presence_penalty, frequency_penalty) in [
        (sampled, None, 0.0, 0.0),
        (None, Some(1.5), 0.0, 0.0),
        (None, None, 1.5, 0.2),
        (sampled, Some(1.2), -0.3, 0.7),
    ] {
        let mut job = Job::greedy(vec![5], STEPS + 1);
        (job.sampling.draw, job.sampling.repetition_penalty) = (draw, repetition_penalty);
        job.sampling.offsets = LogitOffsets { presence_penalty, frequency_penalty, bias: vec![] };
        let [mut plain, mut drafted] = [0, 0].map(|index| rig.row(&job, index));
        let mut sample = |span: RowSpan<RowState>| {
            let logits = logits.narrow(0, span.positions.start as i64, span.positions.len() as i64);
            let tokens = rig.cuda.sample(&rig.stage, &logits, &mut [span]).unwrap();
            Vec::from_iter(Vec::<i64>::try_from(tokens).unwrap().into_iter().map(|it| it as Token))
        };
        let mut text = vec![5];
        text.extend((0..STEPS).flat_map(|step| sample(span(&mut plain, step..step + 1, 0))));

        for (positions, kept) in spans(0..STEPS, 0) {
            let (first, mut tokens) = (positions.start, text[positions.clone()].to_vec());
            let trial = RowSpan { draw: Draw::Trial, ..span(&mut drafted, first..first + 1, 0) };
            assert_eq!(sample(trial), [text[first + 1]], "a trial at {first}");
            if let Some(wrong) = tokens.get_mut(kept) {
                *wrong = (*wrong + 1) % 3001;
            }
            let has_drafts = tokens.len() > 1;
            let drawn = sample(RowSpan { tokens, has_drafts, ..span(&mut drafted, positions, 0) });
            assert_eq!(drawn[..kept], text[first + 1..][..kept], "the span at {first}");
        }
        assert!(!seen.contains(&text), "an option changed nothing");
        seen.push(text);
    }
}

/// Runs every layer's attention for the spans. `qkv` has each layer's inputs for all of them.
fn attend(
    stage: &Stage,
    cuda: &mut Cuda,
    spans: &mut [RowSpan<RowState>],
    qkv: impl Fn(usize) -> Tensor,
) -> Tensor {
    let count: usize = spans.iter().map(|span| span.positions.len()).sum();
    let (rows, layout) = (count.next_power_of_two(), SpanLayout::of(spans.len(), count));
    cuda.begin_decode(stage, spans, rows).unwrap();
    let pass = CudaKernels { spans: layout, ..cuda.pass(stage, rows, None) };
    let layers = (0..stage.layers.len()).map(|layer| {
        let qkv = qkv(layer).constant_pad_nd([0, 0, 0, (rows - count) as i64]);
        let [_, width] = mixer_widths(stage, layer);
        match stage.settings(layer).attention() {
            Some(_) => pass.attention(layer, qkv, width),
            None => pass.linear_attention(layer, qkv, width),
        }
    });
    Tensor::cat(&Vec::from_iter(layers.map(Result::unwrap)), 1).narrow(0, 0, count as i64)
}

/// Two rows take the same inputs in different spans, now together and now in turn.
#[test]
#[ignore = "needs a GPU"]
fn rejected_drafts_leave_no_trace_in_attention() {
    const LENGTH: usize = 300;
    let models = [modern(), uneven(), mixed()];
    for (model, kind) in models.iter().flat_map(|model| KINDS.map(|kind| (model, kind))) {
        let stage = against_cpu::stage(card(), model, kind);
        let (mut cuda, job) = (Cuda::new(&stage).unwrap(), Job::greedy(vec![0], LENGTH + 1));
        let [mut plain, mut rows @ ..] =
            [0; 3].map(|_| new_row(&stage, &job, 0, cuda.state(&stage, &job).unwrap()));
        let inputs = Vec::from_iter((0..model.layers.len()).map(|layer| {
            against_cpu::random(&stage, layer, &[LENGTH, mixer_widths(&stage, layer)[0]])
        }));
        let expected = Vec::from_iter((0..LENGTH).map(|step| {
            let qkv = |layer: usize| inputs[layer].narrow(0, step as i64, 1);
            attend(&stage, &mut cuda, &mut [span(&mut plain, step..step + 1, 0)], qkv)
        }));

        let mut left = [0, 2].map(|skipped| spans(0..LENGTH, skipped).into_iter().peekable());
        for turn in 0.. {
            if left.iter_mut().all(|spans| spans.peek().is_none()) {
                break;
            }
            let due = rows.iter_mut().zip(&mut left).enumerate().filter(|it| it.0 != turn % 3);
            let due = due.filter_map(|(_, (row, left))| {
                let (positions, kept) = left.next()?;
                let has_drafts = positions.len() > 1;
                Some((RowSpan { has_drafts, ..span(row, positions.clone(), 0) }, (positions, kept)))
            });
            let (mut spans, parts): (Vec<_>, Vec<_>) = due.unzip();
            if spans.is_empty() {
                continue;
            }
            let qkv = |layer: usize| {
                let of_each = parts.iter().map(|(positions, kept)| {
                    let own =
                        inputs[layer].narrow(0, positions.start as i64, positions.len() as i64);
                    let (own, wrong) = (own.copy(), [0.5, f64::INFINITY][turn % 2]);
                    let _ = own.slice(0, *kept as i64, None, 1).fill_(wrong);
                    own
                });
                Tensor::cat(&Vec::from_iter(of_each), 0)
            };
            let (attended, mut first) = (attend(&stage, &mut cuda, &mut spans, qkv), 0);
            for (positions, kept) in &parts {
                let expected = Tensor::cat(&expected[positions.start..][..*kept], 0);
                let own = attended.narrow(0, first, *kept as i64);
                assert!(own.equal(&expected), "{kept} of {positions:?} in {kind:?}");
                first += positions.len() as i64;
            }
        }
    }
}
