//! Whatever a task says, a node finds one kind's words in its error and nothing of the task.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::TaskErrorKind::{ArgsInvalid, Execution, ModelNotDownloaded};
use super::*;
use crate::engine::OpenError;
use crate::models::ModelConfig;
use crate::models::hub::HubError;
use crate::text::generation::GenerationDefaults;
use crate::text::prompt::fixtures;

const KINDS: [TaskErrorKind; 3] = [ArgsInvalid, ModelNotDownloaded, Execution];
const MARK: &str = "secret";

fn failing_tasks(text: &str) -> Vec<Value> {
    let template = |source: String| json!({"template_args": {"chat_template": source, text: text}});
    vec![
        json!({"model": [text]}),
        json!({"dtype": text}),
        json!({"seed": text}),
        json!({"tools": [text]}),
        json!({"messages": [{"role": text}]}),
        json!({"messages": [{"content": [{"type": "text", "text": text, text: text}]}]}),
        json!({"messages": [{"content": [{"type": "image", "base64": format!("{text}!")}]}]}),
        json!({"generation_config": {"top_p": text, text: text}}),
        json!({"generation_config": {"stop_strings": vec![text; 300]}}),
        json!({"messages": [{"role": "tool", "content": text}]}),
        template(format!("{{{{ raise_exception('{text}') }}}}")),
        template(format!("{{{{ messages['{text}'].{MARK}() }}}}")),
        template(format!("{{% {text} %}}")),
    ]
}

#[test]
fn a_traceback_names_its_kind_alone() {
    let raises = "{{ raise_exception(messages[0].content) if messages[0].role == 'tool' }}secret";
    let tokenizer = fixtures::byte_level(json!({"chat_template": raises}));
    let folder = fixtures::folder(&[("generation_config.json", json!({}))]);
    let defaults = GenerationDefaults::load(folder.path()).unwrap();

    let mut words = KINDS.map(|kind| kind.to_string()).to_vec();
    words.extend(["Task ", "args invalid", ": ", "\n"].map(String::from));
    let pieces = prop::collection::vec(prop::sample::select(words), 0..4);
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(64) };
    proptest!(config, |(pieces in pieces)| {
        let (words, text) = (pieces.concat(), pieces.concat() + MARK);
        let mut errors = vec![
            LlmTask::parse(&text).unwrap_err(),
            TaskError::execution(&words),
            TaskError::model_not_downloaded(&words),
            OpenError::from(HubError::Malformed(text.clone())).into(),
            OpenError::from(ModelConfig::load(&folder.path().join(&text)).err().unwrap()).into(),
            GenerationDefaults::load(&folder.path().join(&text)).unwrap_err().into(),
            RunError::from(crate::engine::EngineError::Refused(text.clone())).into(),
        ];
        for fields in failing_tasks(&text) {
            let mut task = json!({"model": text, "messages": [{"role": "user", "content": text}]});
            task.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            let prepared = LlmTask::parse(&task.to_string())
                .and_then(|task| prepare(&task, &tokenizer, &defaults, Executor::Classic));
            errors.push(prepared.err().unwrap_or_else(|| panic!("{fields} passes")));
        }
        for error in errors {
            let traceback = error.traceback();
            let named = KINDS.into_iter().filter(|kind| traceback.contains(&kind.to_string()));
            prop_assert_eq!(named.collect::<Vec<_>>(), [error.kind], "{}", traceback);
            prop_assert!(!traceback.contains(MARK), "{}", traceback);
        }
    });
}
