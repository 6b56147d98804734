//! A prediction head's logits, against those of a PyTorch head made of transformers' layers.

use std::fs;
use std::path::Path;

use crynux_tests::Tiny;
use serde::Deserialize;
use serde_json::Value;

use crate::invariant::rig::invariant;

/// The logits have a deviation of about 4, and differ by up to 2e-4 on one processor.
const TOLERANCE: f32 = 1e-3;

#[derive(Deserialize)]
struct Expected {
    prompt: String,
    prompt_ids: Vec<u32>,
    completion_ids: Vec<u32>,
    /// By the tokens generated after the first, and then by draft.
    draft_logits: Vec<Vec<Vec<f32>>>,
}

#[derive(Deserialize)]
struct Report {
    prompt_ids: Vec<u32>,
    completion_ids: [Vec<u32>; 1],
    draft_rounds: Vec<Round>,
    drafted_tokens: usize,
    accepted_tokens: usize,
}

#[derive(Deserialize)]
struct Round {
    after: usize,
    drafts: Vec<u32>,
}

fn read<T: for<'a> Deserialize<'a>>(path: &Path) -> T {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Returns whether a round followed a pass that kept all of its drafts.
fn check(name: &str, ranks: usize, mode: &str, drafts: usize) -> bool {
    let model = Tiny::made_by("vision").model(name);
    let expected: Expected = read(&model.join("expected-drafts.json"));
    let tokens = &expected.completion_ids;
    let folder = tempfile::tempdir().unwrap();
    let [report, logits] = ["report", "logits"].map(|name| folder.path().join(name));
    (invariant(ranks, 1).option("--model", &model).option("--prompt", &expected.prompt))
        .args(["--dtype", "float32", "--temperature", "0", "--chunk-tokens", "64", "--mode", mode])
        .option("--max-new-tokens", tokens.len().to_string())
        .option("--speculate", drafts.to_string())
        .option("--draft-logits", &logits)
        .option("--report", &report)
        .succeeds();
    assert_eq!(read::<Value>(&report)["world_size"], ranks);
    let report: Report = read(&report);
    assert_eq!((&report.prompt_ids, &report.completion_ids[0]), (&expected.prompt_ids, tokens));

    let file = fs::read(logits).unwrap();
    let mut values = file.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    let mut accepted = Vec::new();
    for Round { after, drafts } in &report.draft_rounds {
        for (draft, row) in expected.draft_logits[after - 1][..drafts.len()].iter().enumerate() {
            for &value in row {
                let error = (values.next().unwrap() - value).abs();
                assert!(
                    error <= TOLERANCE,
                    "{name} on {ranks}, draft {draft} after {after}: {error}"
                );
            }
        }
        accepted.push(drafts.iter().zip(&tokens[*after..]).take_while(|(a, b)| a == b).count());
    }
    assert_eq!(values.next(), None);
    let drafted: usize = report.draft_rounds.iter().map(|round| round.drafts.len()).sum();
    assert_eq!([report.drafted_tokens, report.accepted_tokens], [drafted, accepted.iter().sum()]);
    // Rounds have followed a pass that kept none of its drafts, and one that kept some.
    accepted.pop();
    assert!([0, 1].iter().all(|count| accepted.contains(count)), "{name}: {accepted:?}");
    accepted.contains(&drafts)
}

#[test]
fn a_head_has_the_logits_of_transformers_layers() {
    check("qwen3-5-head", 1, "device-map", 3);
    assert!(check("qwen3-5-head", 3, "tensor-parallel", 2));
    check("qwen3-5-moe-head", 1, "device-map", 2);
    check("qwen3-5-moe-head", 3, "tensor-parallel", 3);
}

#[test]
fn draft_logits_need_a_drafter_and_a_bounded_answer() {
    let folder = tempfile::tempdir().unwrap();
    let launch = |model| {
        let launch = invariant(1, 1).option("--model", Tiny::made_by("vision").model(model));
        launch.option("--prompt", "Hi").option("--draft-logits", folder.path().join("logits"))
    };
    launch("qwen3-5").fails_with(&["--draft-logits", "prediction head"]);
    let endless = launch("qwen3-5-head").option("--max-new-tokens", "200000");
    endless.fails_with(&["--draft-logits", "2.0 GiB", "111848 or fewer"]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}
