//! The host's shortcuts against libtorch's own operations, which transformers calls.

use crynux_protocol::job::{Job, SamplingFilters};
use tch::{Kind, Tensor};

use super::{FILTERED, Sampler, filter, host};
use crate::device::Device;
use crate::sys::torch::Generator;

const CPU: Device = Device::Cpu { threads: 1 };

/// Those that come from bfloat16 have many ties.
fn logits(seed: u64, shape: [i64; 2]) -> Tensor {
    let mut logits = Tensor::empty(shape, (Kind::Float, CPU.torch()));
    Generator::new(CPU.torch(), seed).unwrap().normal(&mut logits).unwrap();
    (logits + 12).to_kind(Kind::BFloat16).to_kind(Kind::Float)
}

fn filters(top_k: usize, top_p: Option<f64>, min_p: Option<f64>) -> SamplingFilters {
    SamplingFilters { temperature: Some(0.7), top_k: Some(top_k), top_p, min_p, typical_p: None }
}

/// Compares every token that the shortcut finds, and returns how many draws it left to libtorch.
fn undecided_draws(logits: &Tensor, filters: &SamplingFilters, draws: usize) -> usize {
    let probabilities = filter(logits.shallow_clone(), filters, 1).unwrap().softmax(-1, None);
    let (mut generator, mut noise) = (Generator::new(CPU.torch(), 1).unwrap(), logits.empty_like());
    let mut is_undecided = || {
        generator.exponential(&mut noise).unwrap();
        let Some(ours) = host::draw(logits, filters, &noise).unwrap() else { return true };
        assert_eq!(ours, (&probabilities / &noise).argmax(-1, true), "{filters:?}");
        false
    };
    (0..draws).filter(|_| is_undecided()).count()
}

#[test]
fn the_shortcut_draws_libtorchs_token_and_rarely_declines() {
    for filters in [
        filters(20, Some(0.8), None),
        filters(50, None, None),
        filters(40, Some(0.95), Some(0.3)),
        filters(5000, Some(0.5), Some(0.0)),
    ] {
        let undecided = |seed| undecided_draws(&logits(seed, [1, 331]), &filters, 100);
        assert!((0..40).map(undecided).sum::<usize>() < 600, "{filters:?}");
    }
    assert!(undecided_draws(&logits(1, [2, 151_936]), &filters(20, Some(0.8), None), 20) < 15);
}

#[test]
fn the_shortcut_declines_where_the_order_of_equal_scores_decides() {
    let (equal, narrow) = (logits(2, [1, 200]).zeros_like(), filters(20, Some(0.3), None));
    assert_eq!(undecided_draws(&equal, &narrow, 50), 50);
    assert_eq!(undecided_draws(&equal.full_like(FILTERED), &narrow, 1), 1);
    // One token has three quarters of the probability, so the cut falls among the others.
    let _ = equal.get(0).get(7).fill_(4.5);
    assert!((1..50).contains(&undecided_draws(&equal, &filters(20, Some(0.9), None), 100)));
    assert_eq!(undecided_draws(&equal, &narrow, 50), 0);
}

fn sampler(on_host: bool) -> Sampler {
    let mut job = Job { rows: 2, seed: 9, ..Job::greedy((0..300).collect(), 8) };
    job.sampling.draw = Some(filters(20, Some(0.8), None));
    (job.sampling.repetition_penalty, job.sampling.on_host) = (Some(1.05), on_host);
    Sampler::new(CPU, &job, 331, Default::default()).unwrap()
}

#[test]
fn noise_that_is_drawn_ahead_is_the_generators_own() {
    let tokens = |on_host| {
        let (mut sampler, logits) = (sampler(on_host), logits(3, [2, 331]));
        let steps: Vec<_> = (0..30).map(|_| sampler.choose(&logits).unwrap().checked).collect();
        Vec::<i64>::try_from(Tensor::cat(&steps, 0).view([-1])).unwrap()
    };
    let ahead = tokens(true);
    assert_eq!(ahead, tokens(false));
    assert!(ahead.iter().all(|&token| token >= 0) && ahead[..30] != ahead[30..]);
}

#[test]
fn a_row_with_no_finite_probabilities_is_marked() {
    for bad in [f64::NAN, -f64::NAN, f64::INFINITY] {
        let logits = logits(4, [2, 331]);
        let _ = logits.get(1).get(77).fill_(bad);
        let next = sampler(true).choose(&logits).unwrap();
        assert!(next.checked.int64_value(&[0, 0]) >= 0);
        assert_eq!(next.checked.int64_value(&[1, 0]), -1, "{bad}");
    }
}
