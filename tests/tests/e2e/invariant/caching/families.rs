//! Every tiny model meets each event, on one rank and on three in both modes.

use std::path::Path;

use crynux_launch::engine::Finish;
use crynux_launch::planner::PlanOptions;
use crynux_protocol::description::Quantize;
use crynux_protocol::job::Job;
use crynux_protocol::plan::{CacheDType, Pool};
use crynux_protocol::step::PAGE_TOKENS as PAGE;
use crynux_tests::{CpuGroup, Mode, Tiny};

use super::jobs::*;
use super::rig::{Expected, Rig, group};

const SPLITS: [(usize, Mode); 3] =
    [(1, Mode::DeviceMap), (3, Mode::TensorParallel), (3, Mode::DeviceMap)];
/// A replay of so many tokens takes several passes, and crosses a page.
const TOKENS_BEFORE_THE_KILL: usize = 70;

/// One model's jobs for each event, with their cold answers.
struct Cases {
    shared: Expected,
    hits: Vec<usize>,
    killed: Expected,
    evicted: Expected,
    evicting: Expected,
    preempted: Expected,
    has_only_windows: bool,
}

impl Cases {
    fn new(cold: &Rig) -> Self {
        let (paging, model) = (cold.llm.model.plan().paging.unwrap(), cold.llm.model.description());
        let has_windows = model.layers.iter().any(|layer| layer.window().is_some());
        assert_eq!(paging.blocks[Pool::WindowPages] > 0, has_windows, "{}", cold.name);
        let has_only_windows = paging.blocks[Pool::Pages] == 0;

        let (shared, hits, long) = match cold.llm.vision() {
            Some(_) => shared_picture(cold),
            None => shared_text(),
        };
        let rows = with_an_early_end(in_two_sampled_rows(greedy(2, 58, 80)), cold);
        // Four rows fill eight pages only after 70 tokens each, and two rows after 198. Rows with
        // only windows never do, so two more join them, which would need ten if they kept theirs.
        let mut preempted = vec![greedy(3, 58, 204), greedy(4, 58, 204), rows.clone()];
        if has_only_windows {
            preempted.insert(0, in_two_sampled_rows(greedy(5, 58, 210)));
        }
        // Each leaves one page. A window needs only a prefix's last page, which is evicted last.
        let evicting = (0..if has_only_windows { 8 } else { 5 }).map(|it| greedy(10 + it, 90, 1));
        let cases = Self {
            shared: cold.expect(shared),
            hits,
            killed: cold.expect(vec![rows, long]),
            evicted: cold.expect(vec![greedy(6, 300, 2)]),
            evicting: cold.expect(evicting.collect()),
            preempted: cold.expect(preempted),
            has_only_windows,
        };
        let uneven = &cases.killed.answers[0];
        assert_eq!(uneven.rows[0][30..], [cases.killed.jobs[0].pad_token; 50], "{}", cold.name);
        assert!(cases.preempted.answers.iter().all(|it| it.finish == Finish::MaxNewTokens));
        cases
    }

    fn check(&self, group: &CpuGroup, model: &Path, options: &PlanOptions) {
        let plan = |chunk, cache_tokens| PlanOptions {
            chunk_tokens: Some(chunk),
            cache_tokens,
            ..options.clone()
        };
        let roomy = Rig::new(group, model, plan(PAGE, None));
        assert_eq!(roomy.check(&self.shared), self.hits, "{}", roomy.name);
        roomy.check_with_a_kill(&self.killed, TOKENS_BEFORE_THE_KILL);

        let tight = Rig::new(group, model, plan(3 * PAGE, Some(8 * PAGE)));
        let name = &tight.name;
        assert_eq!([(); 2].map(|()| tight.check(&self.evicted)[0]), [0, 4 * PAGE], "{name}");
        tight.check(&self.evicting);
        assert!(tight.check(&self.evicted)[0] < 4 * PAGE, "{name} evicted nothing");

        let before = tight.preemptions();
        tight.check(&self.preempted);
        let preemptions = tight.preemptions() - before;
        assert!(preemptions >= if self.has_only_windows { 1 } else { 2 }, "{name}: {preemptions}");
    }
}

/// Jobs that share a prefix, their hits, and a job with that prefix and a long answer.
type Sharing = (Vec<Job>, Vec<usize>, Job);

fn shared_text() -> Sharing {
    let first = greedy(1, 300, 3);
    let branch = in_two_sampled_rows(parting_at(3 * PAGE + 8, first.clone()));
    // Its last page is cached, but must be computed for the logits.
    let whole_pages = greedy(1, 4 * PAGE, 3);
    let jobs = vec![first.clone(), branch, whole_pages, in_two_sampled_rows(first)];
    (jobs, vec![0, 3 * PAGE, 3 * PAGE, 4 * PAGE], greedy(1, 300, 80))
}

/// The hits end inside the picture, past it, and before another picture of the same size.
fn shared_picture(Rig { llm, name, .. }: &Rig) -> Sharing {
    let first = with_a_picture(llm, 1, 3);
    let pictures = picture_positions(llm, &first);
    let (end, last) = (pictures.concat().last().unwrap() + 1, first.prompt.len() - 1);
    let [inside, past] = [end, last].map(|position| position / PAGE * PAGE);
    let is_cut = |at| pictures.iter().any(|it| it.contains(&(at - 1)) && it.contains(&at));
    assert!(is_cut(inside) && is_cut(2 * PAGE) && past > end, "{name}: {pictures:?}");
    let jobs = vec![
        first.clone(),
        in_two_sampled_rows(parting_at(end + 1, first.clone())),
        parting_at(last, first),
        with_a_picture(llm, 2, 3),
    ];
    (jobs, vec![0, inside, past, PAGE], with_a_picture(llm, 1, 80))
}

/// The first group gives the cold answers.
fn check_model(groups: &[CpuGroup], model: &Path, options: PlanOptions) {
    let cases = Cases::new(&Rig::cold(&groups[0], model, options.clone()));
    groups.iter().for_each(|group| cases.check(group, model, &options));
}

fn check_every_model(tiny: &Tiny) {
    let groups = SPLITS.map(|(ranks, mode)| group(ranks, mode));
    for name in tiny.names() {
        // Llama's variants keep their cache as it does, so one rank shows enough of them.
        let groups = if name.starts_with("llama-") { &groups[..1] } else { &groups };
        check_model(groups, &tiny.model(name), PlanOptions::default());
    }
}

#[test]
fn plain_families_keep_their_cold_answers() {
    check_every_model(Tiny::get());
}

#[test]
fn modern_families_keep_their_cold_answers() {
    check_every_model(Tiny::modern());
}

/// All get hits and chunks on three ranks. One, whose layers' caches differ in shape, meets every
/// event.
#[test]
fn recent_families_keep_their_cold_answers() {
    let (tiny, groups) = (Tiny::recent(), [SPLITS[0], SPLITS[1]].map(|(n, mode)| group(n, mode)));
    for name in tiny.names() {
        let (model, (jobs, hits, _)) = (tiny.model(name), shared_text());
        let expected = Rig::cold(&groups[0], &model, PlanOptions::default()).expect(jobs);
        let options = PlanOptions { chunk_tokens: Some(PAGE), ..Default::default() };
        assert_eq!(Rig::new(&groups[1], &model, options).check(&expected), hits, "{name}");
    }
    check_model(&groups[..1], &tiny.model("gemma4-moe"), PlanOptions::default());
}

#[test]
fn vision_families_keep_their_cold_answers() {
    check_every_model(Tiny::made_by("vision"));
}

/// The first model's keys have a bias, and some of its layers have a window.
#[test]
fn an_fp8_cache_and_quantised_weights_keep_their_cold_answers() {
    let groups = SPLITS.map(|(ranks, mode)| group(ranks, mode));
    for (model, quantize) in [
        (Tiny::get().model("qwen2-sliding"), None),
        (Tiny::modern().model("qwen3-5-moe"), Some(Quantize::Int4)),
    ] {
        let options = PlanOptions { quantize, kv_cache: CacheDType::Fp8, ..Default::default() };
        check_model(&groups, &model, options);
    }
}

#[test]
fn long_rope_does_not_reuse_a_page_of_short_rope() {
    let (group, model) = (group(1, Mode::DeviceMap), Tiny::modern().model("phi3-long"));
    let cold = Rig::cold(&group, &model, PlanOptions::default());
    let mut jobs = [greedy(1, PAGE, 1), greedy(1, PAGE + 30, 3)];
    jobs.iter_mut().for_each(|job| _ = cold.llm.model.choose_rope_scaling(job));
    assert_eq!(jobs.each_ref().map(|job| job.uses_long_rope), [false, true]);
    let [short, long] = jobs.map(|job| cold.expect(vec![job]));

    let rig = Rig::new(&group, &model, PlanOptions::default());
    assert_eq!([&short, &long, &long].map(|jobs| rig.check(jobs)[0]), [0, 0, PAGE]);
}
