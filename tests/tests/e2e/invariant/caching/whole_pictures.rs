//! Gemma's image tokens see their whole picture, wherever chunks and cache hits begin.

use crynux_launch::planner::PlanOptions;
use crynux_launch::text::llm::Llm;
use crynux_protocol::description::DType;
use crynux_protocol::job::Job;
use crynux_protocol::plan::Numerics;
use crynux_protocol::step::PAGE_TOKENS as PAGE;
use crynux_tests::{Mode, Tiny};

use super::jobs::{greedy, noise, picture_positions};
use super::rig::{Rig, group};

/// Pictures with nothing but their markers between them.
fn album(llm: &Llm, seeds: [u64; 5]) -> Job {
    let (images, params) = (seeds.map(noise).into(), Default::default());
    let Job { prompt, images, .. } =
        llm.prepare_message(Default::default(), "Why?", images, &params).unwrap().job;
    Job { prompt, images, ..greedy(0, 0, 4) }
}

#[test]
fn close_pictures_keep_their_cold_answers() {
    let groups =
        [(1, Mode::DeviceMap), (3, Mode::DeviceMap)].map(|(ranks, mode)| group(ranks, mode));
    for name in ["gemma3", "gemma4"] {
        let model = Tiny::made_by("towers").model(name);
        let cold = Rig::cold(&groups[0], &model, PlanOptions::default());
        let jobs =
            [[1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [1, 2, 7, 4, 5]].map(|it| album(&cold.llm, it));
        let pictures = picture_positions(&cold.llm, &jobs[0]);
        let is_cut = |at| pictures.iter().any(|it| it.contains(&(at - 1)) && it.contains(&at));
        assert!((1..=4).all(|page| is_cut(page * PAGE)), "{name}: {pictures:?}");
        let hits = [0, pictures[4][0], pictures[2][0]].map(|parting| parting / PAGE * PAGE);
        let expected = cold.expect(jobs.into());

        for group in &groups {
            let options = PlanOptions { chunk_tokens: Some(1), ..Default::default() };
            let rig = Rig::new(group, &model, options);
            assert_eq!(rig.llm.model.plan().paging.unwrap().chunk_tokens, 3 * PAGE);
            assert_eq!(rig.check(&expected), hits, "{}", rig.name);
        }
    }
}

/// A few tokens could stay the same under a wrong mask. The logits could not.
#[test]
fn their_logits_are_close_to_those_of_transformers_masks() {
    let group = group(1, Mode::DeviceMap);
    for name in ["gemma3", "gemma4"] {
        let model = Tiny::made_by("towers").model(name);
        let [reference, invariant] = [Numerics::Reference, Numerics::Invariant].map(|numerics| {
            let options = PlanOptions { numerics: Some(numerics), ..Default::default() };
            let llm = group.open_with(model.to_str().unwrap(), DType::Float32, options);
            let job = Job {
                keep_logits: true,
                max_new_tokens: 1,
                logprobs: None,
                ..album(&llm, [1, 2, 3, 4, 5])
            };
            let bytes = group.engine.submit(&llm.model, job).unwrap().wait().unwrap().logits;
            Vec::from_iter(bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)))
        });
        let errors = reference.iter().zip(&invariant).map(|(one, other)| (one - other).abs());
        let error = errors.reduce(f32::max).unwrap();
        assert!(error < 1e-3, "{name}: {error}");
    }
}
