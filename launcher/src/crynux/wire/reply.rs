//! The frame in which a worker answers a task.

use crynux_protocol::description::DType;
use serde_json::{Value, json};

use super::{ModelFile, TaskFrame};
use crate::crynux::release::Release;

const MAX_EXCEPTION_CHARS: usize = 600;

#[derive(Clone, Debug)]
pub struct Reply {
    pub outcome: Outcome,
    pub frame: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Success,
    /// The node searches all of the traceback for the words of a verdict.
    Error(String),
    /// A status that is newer than this program.
    Other(String),
}

impl Reply {
    /// The success of an inference task whose model is loaded in `dtype`.
    pub fn of_inference(task: &TaskFrame, release: &Release, dtype: DType) -> Self {
        let mut result = json!({"status": "success"});
        if release.loads_by_commit {
            result["execution_dtype"] = dtype.to_string().into();
        }
        if let Some(hash) = task.inference().and_then(|task| task.cache_hash.as_deref()) {
            result["model_cache_hash"] = hash.into();
        }
        Self::new(task, Outcome::Success, result)
    }

    /// The success of a download. `files` are those that the task has listed, with their commits.
    pub fn of_download(task: &TaskFrame, files: &[ModelFile]) -> Self {
        let mut result = json!({"status": "success"});
        if !files.is_empty() {
            result["model_files"] = json!(files);
        }
        Self::new(task, Outcome::Success, result)
    }

    pub fn of_error(task: &TaskFrame, traceback: String, gpu_count: usize) -> Self {
        let result = json!({"status": "error", "traceback": traceback, "gpu_count": gpu_count});
        Self::new(task, Outcome::Error(traceback), result)
    }

    fn new(task: &TaskFrame, outcome: Outcome, result: Value) -> Self {
        let frame =
            json!({"task_name": task.role, "task_id_commitment": task.id, "result": result});
        Self { outcome, frame: frame.to_string() }
    }

    /// The id of the task that `frame` answers, if it answers one, and the reply if it is sound.
    pub fn parse(frame: &str) -> Option<(String, Option<Self>)> {
        let fields: Value = serde_json::from_str(frame).ok()?;
        let (id, result) = (fields["task_id_commitment"].as_str()?, fields.get("result")?);
        let outcome = result["status"].as_str().map(|status| match status {
            "success" => Outcome::Success,
            "error" => Outcome::Error(result["traceback"].as_str().unwrap_or_default().into()),
            other => Outcome::Other(other.into()),
        });
        Some((id.into(), outcome.map(|outcome| Self { outcome, frame: frame.into() })))
    }

    /// A field in which the two differ. To a node, a null field is an absent one.
    pub fn differing_field(&self, other: &Self) -> Option<String> {
        let fields = |reply: &Self| serde_json::from_str(&reply.frame).unwrap_or_default();
        differing_field(&fields(self), &fields(other))
    }
}

fn differing_field(one: &Value, other: &Value) -> Option<String> {
    let keys = [one, other].into_iter().flat_map(Value::as_object).flat_map(|it| it.keys());
    keys.filter(|&key| one[key] != other[key]).find_map(|key| match one[key].is_object() {
        true if other[key].is_object() => differing_field(&one[key], &other[key]),
        _ => Some(key.clone()),
    })
}

/// The exception that ends a Python traceback, on one line. Its message may have had several.
pub fn final_exception(traceback: &str) -> String {
    let after_frames = traceback.rsplit_once("\n  File \"").map_or(traceback, |(_, rest)| {
        let source = rest.split_inclusive('\n').skip(1).take_while(|line| line.starts_with(' '));
        let start = rest.find('\n').map_or(0, |end| end + 1) + source.map(str::len).sum::<usize>();
        &rest[start..]
    });
    let words: Vec<_> = after_frames.split_whitespace().collect();
    words.join(" ").chars().take(MAX_EXCEPTION_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::crynux::release::{V3_5, V3_8};

    #[test]
    fn a_message_of_several_lines_is_kept_whole() {
        let traceback = "Traceback (most recent call last):\n  File \"a.py\", line 1, in f\n    g()\n\
            KeyError: 1\n\nDuring handling\n\n  File \"b.py\", line 2, in g\n    raise e\n    ^^^\n\
            NotFound: 404\n\nNo repository a/b.\nFor more details, see the manual\n";
        let expected = "NotFound: 404 No repository a/b. For more details, see the manual";
        assert_eq!(final_exception(traceback), expected);
        assert_eq!(final_exception("Task args invalid: seed\n"), "Task args invalid: seed");
    }

    #[test]
    fn replies_differ_in_any_field_that_is_not_null() {
        let task = TaskFrame::llm("a", "{}", Path::new("out"), None);
        let differs = |release, result: Value| {
            let frame =
                json!({"task_name": "inference", "task_id_commitment": "a", "result": result});
            let stock = Reply::parse(&frame.to_string()).unwrap().1.unwrap();
            Reply::of_inference(&task, release, DType::BFloat16).differing_field(&stock)
        };
        let with_dtype = json!({"status": "success", "execution_dtype": "bfloat16", "score": null});
        assert_eq!(differs(&V3_8, with_dtype.clone()), None);
        assert_eq!(differs(&V3_5, with_dtype).as_deref(), Some("execution_dtype"));
        assert_eq!(
            differs(&V3_8, json!({"status": "success"})).as_deref(),
            Some("execution_dtype")
        );
    }
}
