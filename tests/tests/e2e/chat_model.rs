//! A doubled BOS, several end tokens, sampling by default, tools and stop strings, as transformers
//! has them.

use crynux_tests::{Mode, Tiny, run_tasks};

#[test]
fn a_tiny_chat_model_answers_as_in_transformers() {
    let cases = Tiny::made_by("text").expected().as_array().unwrap();
    let tasks: Vec<_> = cases.iter().map(|case| case["task"].as_str().unwrap()).collect();

    for ranks in [1, 2] {
        let outcomes = run_tasks(&tasks, ranks, Mode::DeviceMap).outcomes;
        for ((task, case), outcome) in tasks.iter().zip(cases).zip(outcomes) {
            let (ours, theirs) = (&outcome.result, case["result"].as_str().unwrap());
            let has_stop_strings = task.contains("/stop-");
            if has_stop_strings {
                // transformers has no finish reasons, and the stock worker none for stop strings.
                let reasonless = |result: &str| result.replace(r#""stop""#, r#""length""#);
                assert_eq!(reasonless(ours), reasonless(theirs), "{task}");
            } else {
                assert_eq!(ours, theirs, "{task}");
            }
            // A stopped row that waits for others is fed its own tokens here, and padding there.
            if !has_stop_strings || case["tokens"].as_array().unwrap().len() == 1 {
                assert_eq!(outcome.logits_sha256, case["logits_sha256"], "{task}");
            }
        }
    }
}
