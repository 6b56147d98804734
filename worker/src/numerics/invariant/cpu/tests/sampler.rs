//! Tests of the sampler and its filters.

use crynux_protocol::job::{Job, LogitOffsets, SamplingFilters, Token};
use crynux_protocol::mask::TokenMask;
use proptest::prelude::*;

use super::super::super::backend::Draw;
use super::super::filters::Candidates;
use super::super::sampler::{SampleInput, Sampler};
use super::super::simd::{Portable, Simd};
use super::support::*;
use crate::decoder::TokenConstraints;

pub const PLAIN: SamplingFilters =
    SamplingFilters { temperature: None, top_k: None, top_p: None, min_p: None, typical_p: None };
const UNCONSTRAINED: &TokenConstraints =
    &TokenConstraints { mask: None, forced: Vec::new(), banned: Vec::new() };

fn survivors(weights: &[f32], draw: SamplingFilters) -> Vec<Token> {
    let logits = weights.iter().map(|weight| weight.ln()).collect();
    Candidates::filtered(Portable, logits, &draw).unwrap().tokens()
}

fn job(draw: Option<SamplingFilters>) -> Job {
    let mut job = Job::greedy(vec![0, 1, 1], 8);
    job.sampling.draw = draw;
    job
}

fn input<'a>(job: &'a Job, logits: &'a [f32]) -> SampleInput<'a> {
    SampleInput { job, row: 0, position: 2, constraints: UNCONSTRAINED, logits }
}

impl Sampler {
    fn choose<S: Simd>(&mut self, simd: S, input: &SampleInput) -> Option<Token> {
        self.draw(simd, input).inspect(|&token| self.record(input.job, token))
    }
}

fn first_choice(input: &SampleInput) -> Option<Token> {
    with_best_simd!(|simd| Sampler::new(input.job, input.logits.len()).choose(simd, input))
}

#[test]
fn top_k_keeps_ties() {
    let top =
        |k| survivors(&[1.0, 3.0, 2.0, 4.0, 2.0, 0.0], SamplingFilters { top_k: Some(k), ..PLAIN });
    assert_eq!(top(1), [3]);
    assert_eq!(top(2), [1, 3]);
    assert_eq!(top(3), [1, 2, 3, 4]);
    assert_eq!(top(99), [0, 1, 2, 3, 4]);
}

#[test]
fn top_p_keeps_the_token_that_reaches_it_and_its_ties() {
    let top =
        |p| survivors(&[0.1, 0.5, 0.05, 0.25, 0.1], SamplingFilters { top_p: Some(p), ..PLAIN });
    assert_eq!(top(0.0), [1]);
    assert_eq!(top(0.49), [1]);
    assert_eq!(top(0.51), [1, 3]);
    assert_eq!(top(0.76), [0, 1, 3, 4]);
    assert_eq!(top(0.96), [0, 1, 2, 3, 4]);
}

#[test]
fn min_p_is_a_share_of_the_largest() {
    let above =
        |p| survivors(&[0.4, 0.1, 0.4, 0.06, 0.04], SamplingFilters { min_p: Some(p), ..PLAIN });
    assert_eq!(above(1.0), [0, 2]);
    assert_eq!(above(0.2), [0, 1, 2]);
    assert_eq!(above(0.0), [0, 1, 2, 3, 4]);
}

#[test]
fn typical_p_may_drop_the_likeliest() {
    // The entropy is 1.47, and the surprises are 0.92, 1.61, 1.61, 2.30 and 2.30.
    let near =
        |p| survivors(&[0.4, 0.2, 0.2, 0.1, 0.1], SamplingFilters { typical_p: Some(p), ..PLAIN });
    assert_eq!(near(0.1), [1, 2]);
    assert_eq!(near(0.5), [0, 1, 2]);
    assert_eq!(near(0.85), [0, 1, 2, 3, 4]);
}

#[test]
fn each_filter_sees_what_the_one_before_left() {
    let (weights, top_p) = ([0.4, 0.3, 0.2, 0.1], Some(0.5));
    assert_eq!(survivors(&weights, SamplingFilters { top_p, ..PLAIN }), [0, 1]);
    assert_eq!(survivors(&weights, SamplingFilters { top_k: Some(2), top_p, ..PLAIN }), [0]);
    assert_eq!(
        survivors(&weights, SamplingFilters { temperature: Some(0.5), top_p, ..PLAIN }),
        [0]
    );
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn selection_cuts_where_a_sort_would(
        weights in prop::collection::vec(1..9u16, 1..100),
        k in 1..100usize,
        p in 0.0..1.0f64,
    ) {
        let mut sorted = weights.clone();
        sorted.sort_by(|a, b| b.cmp(a));
        let least = sorted[k.min(sorted.len()) - 1];
        sorted.retain(|&weight| weight >= least);
        let mut wanted = p * f64::from(sorted.iter().sum::<u16>());
        let least = sorted.iter().find(|&&weight| {
            wanted -= f64::from(weight);
            wanted <= 0.0
        });
        let expected = (0..).zip(&weights).filter(|&(_, weight)| Some(weight) >= least);
        let expected = Vec::from_iter(expected.map(|(token, _)| token));
        let weights = Vec::from_iter(weights.iter().map(|&weight| f32::from(weight)));
        assert_eq!(survivors(&weights, SamplingFilters { top_k: Some(k), top_p: Some(p), ..PLAIN }), expected);
    }
}

#[test]
fn draws_follow_the_probabilities_over_seeds_rows_and_positions() {
    const DRAWS: usize = 20_000;
    let probabilities = [0.05f32, 0.5, 0.15, 0.3];
    let logits = probabilities.map(|probability| 2.0 * probability.ln());
    let mut job = job(Some(SamplingFilters { temperature: Some(2.0), ..PLAIN }));
    for [seed, row, position] in [[1, 0, 0], [0, 1, 0], [0, 0, 1]] {
        let mut draw = |index: usize| {
            job.seed = (seed * index) as u64;
            let input = SampleInput {
                row: row * index,
                position: position * index,
                ..input(&job, &logits)
            };
            first_choice(&input).unwrap() as usize
        };
        // Counting pairs also shows whether neighbouring draws are independent.
        let mut counts = [0.0; 16];
        (0..DRAWS).for_each(|pair| counts[4 * draw(2 * pair) + draw(2 * pair + 1)] += 1.0);
        let terms = counts.iter().enumerate().map(|(pair, count)| {
            let expected = DRAWS as f32 * probabilities[pair / 4] * probabilities[pair % 4];
            (count - expected).powi(2) / expected
        });
        // Chance exceeds this once in a thousand times, at 15 degrees of freedom.
        assert!(terms.sum::<f32>() < 37.7, "{counts:?}");
    }
}

#[test]
fn a_draw_depends_neither_on_earlier_ones_nor_on_the_instruction_set() {
    let (job, logits) = (job(Some(PLAIN)), Vec::from_iter((0..99).map(|id| (id as f32).sin())));
    let mut sampler = Sampler::new(&job, logits.len());
    for position in 0..50 {
        let input = SampleInput { position, ..input(&job, &logits) };
        assert_eq!(sampler.choose(Portable, &input), first_choice(&input));
    }
}

#[test]
fn a_span_with_drafts_leaves_the_sampler_as_plain_steps_do() {
    let mut job = job(Some(PLAIN));
    job.sampling.repetition_penalty = Some(1.5);
    job.sampling.offsets.frequency_penalty = 0.5;
    let logits = Vec::from_iter((0..6 * 9).map(|index| (index as f32).sin()));
    let at = |(position, logits)| SampleInput { position, ..input(&job, logits) };
    let inputs = Vec::from_iter(logits.chunks(9).enumerate().map(at));
    let plain = |steps: usize| {
        let mut sampler = Sampler::new(&job, 9);
        let tokens = Vec::from_iter(inputs[..steps].iter().map(|it| sampler.choose(Portable, it)));
        (sampler, tokens)
    };
    for right in 0..inputs.len() {
        let mut drafts = Vec::from_iter(plain(inputs.len() - 1).1.into_iter().flatten());
        drafts.iter_mut().skip(right).take(1).for_each(|draft| *draft += 1);
        let mut sampler = Sampler::new(&job, 9);
        let trial = sampler.sample_span(Portable, Draw::Trial, &inputs[..1], &[]);
        assert_eq!(trial, plain(1).1);
        let tokens = sampler.sample_span(Portable, Draw::Recorded, &inputs, &drafts);
        assert_eq!((sampler, tokens[..=right].to_vec()), plain(right + 1));
    }
}

#[test]
fn greedy_takes_the_lowest_id_of_a_tie() {
    let mut logits = [-1.0; 21];
    (logits[11], logits[17], logits[20]) = (-0.0, 0.0, 0.0);
    assert_eq!(first_choice(&input(&job(None), &logits)), Some(11));
}

#[test]
fn the_penalty_applies_once_to_each_token_of_prompt_and_output() {
    let mut job = job(None);
    job.sampling.repetition_penalty = Some(2.0);
    let mut sampler = Sampler::new(&job, 4);
    let mut choose = |logits: [f32; 4]| sampler.choose(Portable, &input(&job, &logits));
    assert_eq!(choose([0.0, 5.0, 2.0, 0.0]), Some(1));
    assert_eq!(choose([-1.0, -9.0, -1.5, -9.0]), Some(2));
    assert_eq!(choose([0.0, 0.0, 3.0, 2.0]), Some(3));
}

#[test]
fn presence_and_frequency_count_only_generated_tokens() {
    let tokens = |presence_penalty, frequency_penalty, bias: &[(Token, f32)]| {
        let mut job = job(None);
        job.sampling.offsets =
            LogitOffsets { presence_penalty, frequency_penalty, bias: bias.into() };
        let mut sampler = Sampler::new(&job, 3);
        [(); 6].map(|()| sampler.choose(Portable, &input(&job, &[1.5, 4.0, 2.25])).unwrap())
    };
    assert_eq!(tokens(2.0, 0.0, &[]), [1, 2, 1, 1, 1, 1]);
    assert_eq!(tokens(0.0, 1.0, &[]), [1, 1, 2, 1, 0, 2]);
    assert_eq!(tokens(0.0, 1.0, &[(0, 2.0), (1, f32::NEG_INFINITY)]), [0, 0, 2, 0, 2, 0]);
}

#[test]
fn a_mask_applies_before_the_filters() {
    let constraints =
        &TokenConstraints { mask: Some(TokenMask::Only(vec![1, 3])), ..Default::default() };
    for job in [job(None), job(Some(SamplingFilters { top_k: Some(1), ..PLAIN }))] {
        let masked = SampleInput { constraints, ..input(&job, &[4.0, 1.0, 3.0, 2.0]) };
        assert_eq!(first_choice(&masked), Some(3));
    }
}

#[test]
fn bans_apply_after_forced_tokens() {
    for job in [job(None), job(Some(SamplingFilters { top_k: Some(1), ..PLAIN }))] {
        let choose = |forced: &[Token], banned: &[Token]| {
            let constraints =
                &TokenConstraints { mask: None, forced: forced.to_vec(), banned: banned.to_vec() };
            first_choice(&SampleInput { constraints, ..input(&job, &[4.0, 3.0, 2.0, 1.0]) })
        };
        assert_eq!(choose(&[], &[0]), Some(1));
        assert_eq!(choose(&[2, 3], &[2]), Some(3));
    }
}

#[test]
fn a_row_that_has_ended_gives_the_pad_token() {
    let job = Job { eos_tokens: vec![2], pad_token: 7, ..job(None) };
    let mut sampler = Sampler::new(&job, 3);
    let steps = [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0], [1.0, 0.0, 0.0], [1.0, 0.0, 0.0]];
    let tokens = steps.map(|logits| sampler.choose(Portable, &input(&job, &logits)));
    assert_eq!(tokens, [1, 2, 7, 7].map(Some));
}

#[test]
fn probabilities_that_are_not_finite_give_no_token() {
    let job = job(Some(SamplingFilters { temperature: Some(0.5), top_k: Some(1), ..PLAIN }));
    for logits in [[0.0, f32::NAN], [0.0, f32::MAX], [f32::NEG_INFINITY; 2]] {
        let mut sampler = Sampler::new(&job, 2);
        assert_eq!(sampler.choose(Portable, &input(&job, &logits)), None);
        assert!(sampler.last() < 2);
    }
    let greedy = self::job(None);
    assert_eq!(Sampler::new(&greedy, 2).choose(Portable, &input(&greedy, &[0.0, f32::NAN])), None);
}
