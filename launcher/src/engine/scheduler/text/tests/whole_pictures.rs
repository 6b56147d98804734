//! Models whose image tokens attend to their whole picture.

use crynux_protocol::images::{Picture, VisionInput};
use serde_json::json;

use super::*;
use crate::models::ModelConfig;

const IMAGE_TOKEN: Token = 9;
/// With the rest of the page that it starts in, it fills a chunk.
const PICTURE_TOKENS: usize = 64;

fn harness(blocks: [usize; 3], stages: usize) -> Harness {
    let config = json!({
        "model_type": "gemma3", "text_config": {}, "image_token_index": IMAGE_TOKEN,
        "mm_tokens_per_image": PICTURE_TOKENS, "vision_config": {"image_size": 8, "patch_size": 1},
    });
    let model = ModelConfig::from_json(config.as_object().unwrap()).unwrap().description;
    let mut harness = Harness::new(paged(blocks, stages));
    harness.scheduler.paged = PagedState::of(&harness.scheduler.limits, Some(&model));
    harness
}

/// Twelve pictures with `gap` tokens after each. Page after page ends within one.
fn album(lead: usize, gap: usize) -> Job {
    let pictures = vec![Picture::size_only(8, 8); 12];
    let each = [vec![IMAGE_TOKEN; PICTURE_TOKENS], vec![2; gap]].concat();
    let prompt = [vec![1; lead], each.repeat(pictures.len())].concat();
    let images = VisionInput { pictures, levels: Default::default(), positions: None };
    Job { images: Some(images), ..Job::greedy(prompt, 3) }
}

#[track_caller]
fn assert_no_picture_is_cut(harness: &Harness, id: TaskId, job: &Job) {
    assert!(matches!(harness.last_update(id), TaskUpdate::Done { .. }));
    for span in harness.spans().filter(|span| span.task == id && span.is_prompt()) {
        let around = job.prompt.get(span.positions.end - 1..=span.positions.end);
        assert_ne!(around, Some(&[IMAGE_TOKEN; 2][..]), "{:?}", span.positions);
    }
}

#[test]
fn no_chunk_ends_within_a_picture_alone_or_beside_a_stream() {
    for (blocks, stages) in [(DENSE, 1), (MIXED, 3), ([1000, 8, 0], 1)] {
        for (lead, gap) in [(1, 1), (63, 2), (64, 1), (100, 64), (127, 70)] {
            let (mut harness, job) = (harness(blocks, stages), album(lead, gap));
            if gap > 1 {
                harness.scheduler.submit(0, long_job(0, 1, 5, 100));
            }
            harness.scheduler.submit(1, job.clone());
            harness.finish();
            assert_no_picture_is_cut(&harness, 1, &job);
        }
    }
}

/// The simulated ranks would notice a page that a cancelled prompt had left unfinished.
#[test]
fn a_cancelled_prompt_leaves_only_whole_pages_for_the_next() {
    for blocks in [DENSE, WINDOWED, MIXED] {
        let (mut harness, job) = (harness(blocks, 1), album(30, 2));
        harness.scheduler.submit(0, job.clone());
        (0..4).for_each(|_| assert!(harness.turn()));
        harness.scheduler.cancel(0);
        harness.finish();
        let computed = harness.spans().last().unwrap().positions.end;
        assert!(!computed.is_multiple_of(PAGE_TOKENS));
        harness.scheduler.submit(1, job.clone());
        harness.finish();
        assert_eq!(harness.cached_tokens(1), computed / PAGE_TOKENS * PAGE_TOKENS);
        assert_no_picture_is_cut(&harness, 1, &job);
    }
}
