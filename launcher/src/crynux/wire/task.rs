//! The frame in which a node sends a task.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{MalformedFrame, Role, parse};
use crate::crynux::release::Release;

const IMAGES: u64 = 0;
const LLM: u64 = 1;
const HUGGING_FACE: &str = "huggingface";

/// The keys that came with [`Release::loads_by_commit`].
const COMMIT_KEYS: [&str; 5] = [
    "execution_model_files",
    "requested_model_cache_hash",
    "model_files",
    "revision",
    "weight_file_name",
];

#[derive(Clone, Debug)]
pub struct TaskFrame {
    pub id: String,
    pub role: Role,
    pub kind: TaskKind,
    pub output_dir: Option<PathBuf>,
    /// Its keys at any depth, but for those that every release has.
    newer_keys: Vec<String>,
    frame: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TaskKind {
    Llm(Inference),
    Images(Inference),
    /// The head of a language model's `main`.
    LlmDownload(String),
    /// Language models at given revisions.
    LlmFilesDownload(Vec<ModelFile>),
    ImageDownload(ImageModelName),
    /// Fine-tuning, video, and any type or shape that is newer than this program.
    Other,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Inference {
    #[serde(rename = "task_args")]
    pub args: String,
    /// The commits that the relay has allocated.
    #[serde(rename = "execution_model_files")]
    pub files: Option<Vec<ModelFile>>,
    /// The relay's name for the loaded model, which a reply repeats.
    #[serde(rename = "requested_model_cache_hash")]
    pub cache_hash: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelFile {
    source_type: String,
    pub repository: String,
    /// Empty in a download that asks for the latest commit.
    pub revision: String,
    format: String,
    format_kwargs: Option<Map<String, Value>>,
}

impl Default for ModelFile {
    fn default() -> Self {
        Self::llm("", "")
    }
}

impl ModelFile {
    pub fn llm(repository: &str, revision: &str) -> Self {
        Self {
            source_type: HUGGING_FACE.into(),
            repository: repository.into(),
            revision: revision.into(),
            format: String::new(),
            format_kwargs: Some(Map::new()),
        }
    }

    /// Whether it names a language model on the hub, and says no more.
    pub fn is_llm(&self) -> bool {
        let has_options = self.format_kwargs.as_ref().is_some_and(|options| !options.is_empty());
        self.source_type == HUGGING_FACE && self.format.is_empty() && !has_options
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct ImageModelName {
    pub id: String,
    /// `base`, `lora` or `controlnet`.
    #[serde(default, rename = "type")]
    pub kind: String,
    pub variant: Option<String>,
}

#[derive(Deserialize)]
struct Envelope {
    task: Task,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

#[derive(Deserialize)]
struct Task {
    task_name: Role,
    task_id: String,
    #[serde(flatten)]
    rest: Value,
}

impl TaskFrame {
    /// Fails only if the frame does not say which task it is, and for which worker.
    pub fn parse(frame: &str) -> Result<Self, MalformedFrame> {
        let Envelope { task: Task { task_name: role, task_id: id, rest }, unknown } =
            parse("task", frame)?;
        let output_dir = rest["output_dir"].as_str().map(PathBuf::from);
        let kind = match role {
            Role::Inference => output_dir.as_ref().and_then(|_| inference(&rest)),
            Role::Download => download(&rest),
        };
        Ok(Self {
            id,
            role,
            kind: kind.unwrap_or(TaskKind::Other),
            output_dir,
            newer_keys: unknown.keys().chain(newer_keys(role, &rest)).cloned().collect(),
            frame: frame.into(),
        })
    }

    /// An LLM task as a node would send it, with `file` if it loads by commit.
    pub fn llm(id: &str, args: &str, output_dir: &Path, file: Option<ModelFile>) -> Self {
        let mut task = inference_task(LLM, id, args, output_dir);
        if let Some(file) = file {
            task["requested_model_cache_hash"] = file.revision.as_str().into();
            task["execution_model_files"] = json!([file]);
        }
        Self::of(task)
    }

    /// An image task as a node would send it.
    pub fn images(id: &str, args: &str, output_dir: &Path) -> Self {
        Self::of(inference_task(IMAGES, id, args, output_dir))
    }

    fn of(task: Value) -> Self {
        Self::parse(&json!({"task": task}).to_string()).expect("it has a name and an id")
    }

    pub fn frame(&self) -> &str {
        &self.frame
    }

    pub fn inference(&self) -> Option<&Inference> {
        match &self.kind {
            TaskKind::Llm(inference) | TaskKind::Images(inference) => Some(inference),
            _ => None,
        }
    }

    /// The name in its arguments, for display. Empty if there is none.
    pub fn model_name(&self) -> String {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Named {
            model: Value,
            base_model: Value,
        }
        let named = self.inference().and_then(|task| serde_json::from_str(&task.args).ok());
        let Named { model, base_model } = named.unwrap_or_default();
        let names = [&model, &base_model, &base_model["name"]];
        names.into_iter().find_map(Value::as_str).unwrap_or_default().into()
    }

    /// A key of the frame whose meaning to a worker of `release` is not known.
    pub fn unknown_key(&self, release: &Release) -> Option<&str> {
        let is_known = |key: &&str| release.loads_by_commit && COMMIT_KEYS.contains(key);
        self.newer_keys.iter().map(String::as_str).find(|key| !is_known(key))
    }
}

fn inference(task: &Value) -> Option<TaskKind> {
    let inference = Inference::deserialize(task).ok()?;
    match task["task_type"].as_u64()? {
        LLM => Some(TaskKind::Llm(inference)),
        IMAGES => Some(TaskKind::Images(inference)),
        _ => None,
    }
}

fn download(task: &Value) -> Option<TaskKind> {
    let files = Option::<Vec<ModelFile>>::deserialize(&task["model_files"]).ok()?;
    let (model, files) = (&task["model"], files.unwrap_or_default());
    match (task["task_type"].as_u64()?, model.is_null(), files.is_empty()) {
        (LLM, false, true) => Some(TaskKind::LlmDownload(model["id"].as_str()?.into())),
        (IMAGES, false, true) => {
            ImageModelName::deserialize(model).ok().map(TaskKind::ImageDownload)
        }
        (LLM, true, false) => {
            files.iter().all(ModelFile::is_llm).then_some(TaskKind::LlmFilesDownload(files))
        }
        _ => None,
    }
}

fn newer_keys(role: Role, task: &Value) -> impl Iterator<Item = &String> {
    fn others<'a>(object: &'a Value, known: &[&str]) -> Vec<&'a String> {
        let keys = object.as_object().into_iter().flat_map(Map::keys);
        keys.filter(|key| !known.contains(&key.as_str())).collect()
    }
    let known: &[&str] = match role {
        Role::Inference => &["task_type", "models", "task_args", "output_dir"],
        Role::Download => &["task_type", "model"],
    };
    let models = task["models"].as_array().into_iter().flatten().chain([&task["model"]]);
    let of_models = models.flat_map(|model| others(model, &["id", "type", "variant"]));
    others(task, known).into_iter().chain(of_models)
}

fn inference_task(task_type: u64, id: &str, args: &str, output_dir: &Path) -> Value {
    json!({
        "task_name": Role::Inference,
        "task_type": task_type,
        "task_id": id,
        "models": [],
        "task_args": args,
        "output_dir": output_dir.to_string_lossy(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crynux::release::{V3_5, V3_8};

    fn with(mut task: Value, more: Value) -> TaskFrame {
        task.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        TaskFrame::of(task)
    }

    #[test]
    fn a_key_is_known_only_to_the_releases_that_have_it() {
        let unknown = |more| {
            let task = with(inference_task(LLM, "a", "{}", Path::new("out")), more);
            [&V3_5, &V3_8].map(|release| task.unknown_key(release).unwrap_or_default().to_owned())
        };
        let model = |key: &str| json!({"models": [{"id": "a/b", "type": "base", key: null}]});
        assert_eq!(unknown(model("variant")), ["", ""]);
        assert_eq!(unknown(model("revision")), ["revision", ""]);
        assert_eq!(unknown(model("adapter")), ["adapter", "adapter"]);
        assert_eq!(unknown(json!({"execution_model_files": []})), ["execution_model_files", ""]);
        assert_eq!(unknown(json!({"deadline": 1})), ["deadline", "deadline"]);

        let outer = json!({"task": inference_task(LLM, "a", "{}", Path::new("out")), "trace": 1});
        let outer = TaskFrame::parse(&outer.to_string()).unwrap();
        assert_eq!(outer.unknown_key(&V3_8), Some("trace"));
    }

    #[test]
    fn only_plain_language_models_are_downloaded_by_revision() {
        let kind = |task_type: u64, more| {
            with(json!({"task_name": "download", "task_type": task_type, "task_id": "a"}), more)
                .kind
        };
        let files = |entry| json!({"model": null, "model_files": [entry]});
        let plain = json!({"repository": "a/b"});
        let expected = TaskKind::LlmFilesDownload(vec![ModelFile::llm("a/b", "")]);
        assert_eq!(kind(LLM, files(plain.clone())), expected);
        assert_eq!(kind(IMAGES, files(plain.clone())), TaskKind::Other);
        assert_eq!(
            kind(LLM, json!({"model": {"id": "a"}, "model_files": [plain]})),
            TaskKind::Other
        );
        for (key, value) in [
            ("format", json!("gguf")),
            ("source_type", json!("url")),
            ("format_kwargs", json!({"filename": "a"})),
            ("mirror", json!("a")),
        ] {
            assert_eq!(kind(LLM, files(json!({"repository": "a/b", key: value}))), TaskKind::Other);
        }
    }
}
