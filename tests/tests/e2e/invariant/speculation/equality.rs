//! Every source of drafts gives plain decoding's tokens, logprobs, finish and digest.

use std::fs;
use std::path::{Path, PathBuf};

use crynux_launch::engine::{DraftCounts, Request};
use crynux_launch::planner::PlanOptions;
use crynux_protocol::draft::{DrafterKind, MAX_DRAFTS, Speculation};
use crynux_protocol::step::PAGE_TOKENS as PAGE;
use crynux_tests::{CpuGroup, Mode, Tiny};
use safetensors::SafeTensors;
use tempfile::TempDir;

use super::requests::{Kind, Requests};
use crate::invariant::caching::rig::{Rig, group};

const SPLITS: [(usize, Mode); 3] =
    [(1, Mode::DeviceMap), (3, Mode::TensorParallel), (3, Mode::DeviceMap)];
/// A replay of so many tokens takes several passes.
const TOKENS_BEFORE_THE_KILL: usize = 70;
/// The index of no split.
const UNDISTURBED: usize = usize::MAX;

#[derive(Clone, Debug, PartialEq)]
enum Source {
    LookUp,
    Scripted,
    Head,
    Draft(PathBuf),
}

/// A model's requests and answers, and the groups that must repeat them.
struct Cases<'a> {
    groups: &'a [CpuGroup],
    model: PathBuf,
    requests: Requests,
}

impl<'a> Cases<'a> {
    fn new(groups: &'a [CpuGroup], model: PathBuf) -> Self {
        let off = PlanOptions { speculate: Some(Speculation::Off), ..Default::default() };
        let requests = Requests::new(&Rig::cold(&groups[0], &model, off));
        Self { groups, model, requests }
    }

    /// All requests run in one batch on each split. On the split `disturbed` they are also
    /// preempted, and lose a rank.
    fn check(&self, source: Source, drafts: usize, disturbed: usize) {
        for (split, group) in self.groups.iter().enumerate() {
            let cache_tokens = (split == disturbed).then_some(8 * PAGE);
            let rig = self.rig(group, &source, Speculation::Fixed(drafts), cache_tokens);
            let (requests, answers) = (self.requests(&rig, &source), &self.requests.answers);
            let preemptions = rig.preemptions();
            let counts = match split == disturbed {
                true => rig.check_requests_with_a_kill(requests, answers, TOKENS_BEFORE_THE_KILL),
                false => rig.check_requests(requests, answers),
            };
            assert!(split != disturbed || rig.preemptions() > preemptions, "{}", rig.name);
            self.check_drafts(&rig, &source, &Vec::from_iter(counts.iter().map(|it| it.drafts)));
        }
    }

    /// Each request runs alone, where drafts gain the most. How many there are depends on timing.
    fn check_auto(&self, source: Source) {
        let rig = self.rig(&self.groups[0], &source, Speculation::Auto, None);
        let requests = self.requests(&rig, &source).into_iter();
        let counts = requests
            .zip(self.requests.answers.chunks(1))
            .map(|(request, answer)| rig.check_requests(vec![request], answer)[0].drafts);
        let total = counts.fold(DraftCounts::default(), DraftCounts::plus);
        assert!(has_both(total), "{source:?} for {}: {total}", rig.name);
    }

    fn rig(
        &self,
        group: &'a CpuGroup,
        source: &Source,
        speculation: Speculation,
        cache_tokens: Option<usize>,
    ) -> Rig<'a> {
        let (draft, kind) = match source {
            Source::LookUp | Source::Scripted => (None, None),
            Source::Head => (None, Some(DrafterKind::PredictionHead)),
            Source::Draft(model) => (model.to_str().map(Into::into), Some(DrafterKind::Model)),
        };
        let (speculate, chunk_tokens) = (Some(speculation), Some(PAGE));
        let plan =
            PlanOptions { speculate, draft, chunk_tokens, cache_tokens, ..Default::default() };
        let rig = Rig::new(group, &self.model, plan);
        assert_eq!(rig.llm.model.plan().drafter_kind(), kind, "{}", rig.name);
        rig
    }

    fn requests(&self, rig: &Rig, source: &Source) -> Vec<Request> {
        match source {
            Source::Scripted => self.requests.scripted(&rig.llm),
            _ => self.requests.requests(&rig.llm),
        }
    }

    /// Equal answers show nothing unless drafts were both accepted and rejected.
    fn check_drafts(&self, rig: &Rig, source: &Source, counts: &[DraftCounts]) {
        for kind in self.requests.kinds() {
            let own = self.requests.kinds().zip(counts).filter(|&(other, _)| other == kind);
            let total = own.fold(DraftCounts::default(), |sum, (_, &drafts)| sum.plus(drafts));
            let is_right = match kind {
                Kind::TwoRows => total.drafted_tokens == 0,
                // These answers do not repeat themselves.
                Kind::Hot | Kind::Ends(_) if *source == Source::LookUp => true,
                Kind::Hot | Kind::Ends(_) => total.accepted_tokens > 0,
                _ => has_both(total),
            };
            assert!(is_right, "{kind:?} with {source:?} for {}: {total}", rig.name);
        }
    }
}

fn has_both(drafts: DraftCounts) -> bool {
    (1..drafts.drafted_tokens).contains(&drafts.accepted_tokens)
}

/// A copy of a model that is often right about it. A quarter of its last norm is zero.
fn blunted(tiny: &Tiny, name: &str) -> TempDir {
    let copy = tiny.copy_of(name);
    let path = copy.path().join("model.safetensors");
    let mut file = fs::read(&path).unwrap();
    let (header, tensors) = SafeTensors::read_metadata(&file).unwrap();
    let (start, end) = tensors.info("model.norm.weight").unwrap().data_offsets;
    file[size_of::<u64>() + header + start..][..(end - start) / 4].fill(0);
    fs::write(path, file).unwrap();
    copy
}

fn draft(model: impl AsRef<Path>) -> Source {
    Source::Draft(model.as_ref().into())
}

fn groups() -> [CpuGroup; 3] {
    SPLITS.map(|(ranks, mode)| group(ranks, mode))
}

#[test]
fn dense_and_expert_models_keep_their_plain_answers() {
    let groups = groups();
    let dense = Cases::new(&groups, Tiny::get().model("qwen3"));
    dense.check(Source::LookUp, 4, 0);
    dense.check(Source::Scripted, 7, 1);
    dense.check(draft(Tiny::modern().model("qwen3-5")), 3, 2);
    dense.check_auto(Source::LookUp);

    let experts = Cases::new(&groups, Tiny::modern().model("qwen3-moe"));
    experts.check(Source::LookUp, 2, 2);
    experts.check(Source::Scripted, MAX_DRAFTS, 0);
    experts.check(draft(blunted(Tiny::modern(), "qwen3-moe").path()), 4, 1);
}

#[test]
fn hybrid_and_windowed_models_keep_their_plain_answers() {
    let groups = groups();
    let hybrid = Cases::new(&groups, Tiny::modern().model("qwen3-5"));
    hybrid.check(Source::LookUp, 3, 1);
    hybrid.check(Source::Scripted, MAX_DRAFTS, 2);
    hybrid.check(draft(Tiny::get().model("qwen3")), 2, 0);
    hybrid.check_auto(Source::Scripted);

    let windows = Cases::new(&groups, Tiny::modern().model("gemma3"));
    windows.check(Source::Scripted, MAX_DRAFTS, 1);
    windows.check(draft(blunted(Tiny::modern(), "gemma3").path()), 5, 0);
}

#[test]
fn recent_families_keep_their_plain_answers() {
    let groups = [group(1, Mode::DeviceMap)];
    for name in ["gpt-oss", "gemma4-moe", "qwen3-next", "qwen3-vl-moe", "glm4-moe", "ministral3"] {
        Cases::new(&groups, Tiny::recent().model(name)).check(Source::Scripted, 7, UNDISTURBED);
    }
}

/// These are hybrids that also get a picture.
#[test]
fn models_with_a_prediction_head_keep_their_plain_answers() {
    let (groups, vision) = (groups(), Tiny::made_by("vision"));
    let dense = Cases::new(&groups, vision.model("qwen3-5-head"));
    dense.check(Source::Head, 3, 1);
    dense.check(draft(vision.model("qwen3-5-moe")), 2, 0);
    dense.check_auto(Source::Head);
    Cases::new(&groups, vision.model("qwen3-5-moe-head")).check(Source::Head, 2, 2);
}
