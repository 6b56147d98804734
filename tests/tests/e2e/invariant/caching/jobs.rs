//! The jobs. Their lengths decide which pages they share and fill.

use crynux_launch::text::llm::Llm;
use crynux_launch::text::vision_input::{DecodeMode, ImageFile};
use crynux_protocol::job::{Job, SamplingFilters, Token};
use crynux_protocol::step::PAGE_TOKENS;
use crynux_tests::Random;

use super::rig::Rig;

/// A model's first picture lies on both sides of the second page's end.
const PICTURE_START: usize = 2 * PAGE_TOKENS - 4;

/// One seed's prompts start alike. Every tiny model has a token for each byte.
pub fn greedy(seed: u64, prompt_tokens: usize, new_tokens: usize) -> Job {
    let mut random = Random(seed);
    let prompt = (0..prompt_tokens).map(|_| random.below(256) as Token).collect();
    with_history_rules(Job::greedy(prompt, new_tokens))
}

/// These rules read all of a row's tokens, also those that were cached or replayed.
fn with_history_rules(mut job: Job) -> Job {
    job.sampling.repetition_penalty = Some(1.3);
    job.sampling.rules.no_repeat_ngram = Some(2);
    Job { digest: true, logprobs: Some(2), ..job }
}

pub fn in_two_sampled_rows(mut job: Job) -> Job {
    let draw = SamplingFilters { temperature: Some(1.4), top_p: Some(0.95), ..Default::default() };
    job.sampling.draw = Some(draw);
    Job { rows: 2, seed: 7, ..job }
}

/// Gives a job of two rows an EOS token that ends the first within 30 tokens, and never the second.
pub fn with_an_early_end(job: Job, cold: &Rig) -> Job {
    let rows = cold.expect(vec![job.clone()]).answers.remove(0).rows;
    let eos = rows[0][..30].iter().rfind(|token| !rows[1].contains(token)).unwrap();
    Job { eos_tokens: vec![*eos], pad_token: 256, ..job }
}

pub fn parting_at(position: usize, mut job: Job) -> Job {
    job.prompt[position] = if job.prompt[position] == 1 { 2 } else { 1 };
    job
}

pub fn noise(seed: u64) -> ImageFile {
    let (mut random, mut file) = (Random(seed), Vec::new());
    let pixels = Vec::from_iter((0..120 * 120).map(|_| random.word() as u8));
    let writer = png::Encoder::new(&mut file, 120, 120).write_header();
    writer.unwrap().write_image_data(&pixels).unwrap();
    ImageFile::open(file, DecodeMode::Displayed).unwrap()
}

/// Text, a picture of noise, and over two pages of further text.
pub fn with_a_picture(llm: &Llm, seed: u64, new_tokens: usize) -> Job {
    let prepared = llm.prepare_message(
        Default::default(),
        &"Why? ".repeat(26),
        vec![noise(seed)],
        &Default::default(),
    );
    let message = prepared.unwrap().job;

    // A message starts with its images, so the text before them is added here.
    let lead = PICTURE_START - picture_positions(llm, &message)[0][0];
    let mut job = Job { images: message.images, ..greedy(0, lead, new_tokens) };
    job.prompt.extend(message.prompt);
    if let Some(positions) = job.images.as_mut().and_then(|images| images.positions.as_mut()) {
        let moved = positions.prompt.iter().map(|axes| axes.map(|axis| axis + lead as u32));
        positions.prompt = (0..lead as u32).map(|index| [index; 3]).chain(moved).collect();
        positions.next += lead as u32;
    }
    job
}

/// A tiled image is several pictures.
pub fn picture_positions(llm: &Llm, job: &Job) -> Vec<Vec<usize>> {
    let pictures = &job.images.as_ref().unwrap().pictures;
    llm.vision().unwrap().positions_by_picture(&job.prompt, pictures).unwrap()
}
