//! The router against cases that are worked out by hand.

use crynux_protocol::description::{self, Activation, ExpertGroups, Experts, Mlp, Scores};

use super::super::router::Router;
use super::super::simd::Portable;

fn router(settings: description::Router, count: usize) -> Router<'static> {
    let mlp = Mlp::gated(8, Activation::Silu);
    let experts =
        Experts { count, active: 2, mlp, router: settings, shared: None, is_interleaved: false };
    Router { experts, logit_factor: 1.0, choice_bias: None, expert_scales: None }
}

fn assert_routes(router: &Router, logits: &[f32], expected: [(usize, f32); 2]) {
    let found = router.route(Portable, &mut logits.to_vec());
    let is_close = |(a, b): (&(usize, f32), (usize, f32))| a.0 == b.0 && (a.1 - b.1).abs() < 1e-6;
    assert!(found.len() == 2 && found.iter().zip(expected).all(is_close), "{found:?}");
}

#[test]
fn a_softmax_takes_the_first_of_a_tie_and_scales_its_weights() {
    let logits = [1.0f32, 2.0, 5.0, 2.0].map(f32::ln);
    let plain =
        router(description::Router { renormalizes: false, ..description::Router::SOFTMAX }, 4);
    assert_routes(&plain, &logits, [(2, 0.5), (1, 0.2)]);
    let scaled = Router {
        logit_factor: 0.5,
        expert_scales: Some(&[1.0, 0.7, 1.4, 1.0]),
        ..router(description::Router::SOFTMAX, 4)
    };
    assert_routes(&scaled, &logits.map(|logit| 2.0 * logit), [(2, 1.0), (1, 0.2)]);
}

#[test]
fn groups_and_a_bias_choose_the_experts_but_do_not_weigh_them() {
    let logits = [0.9f32, 0.1, 0.1, 0.6, 0.5, 0.2].map(|score| (score / (1.0 - score)).ln());
    let settings = description::Router {
        scores: Scores::Sigmoid,
        factor: 2.0,
        ..description::Router::SOFTMAX
    };
    assert_routes(&router(settings, 6), &logits, [(0, 1.2), (3, 0.8)]);
    let groups = Some(ExpertGroups { count: 2, active: 1 });
    let grouped = router(description::Router { groups, ..settings }, 6);
    assert_routes(&grouped, &logits, [(3, 1.2 / 1.1), (4, 1.0 / 1.1)]);
    let biased = Router { choice_bias: Some(&[0.0, 0.0, 0.0, 0.0, 0.0, 0.5]), ..grouped };
    assert_routes(&biased, &logits, [(5, 0.5), (3, 1.5)]);
}
