//! The JSON frames that a node and its worker exchange.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const IMAGES: u64 = 0;
const LLM: u64 = 1;

/// The message never quotes the frame, which may hold a task's text.
#[derive(Debug, thiserror::Error)]
#[error("a malformed {0} frame ({1})")]
pub struct MalformedFrame(&'static str, String);

fn parse<T: DeserializeOwned>(kind: &'static str, text: &str) -> Result<T, MalformedFrame> {
    serde_json::from_str(text).map_err(|error| {
        let fault = if error.is_data() { "a missing or wrong field" } else { "broken JSON" };
        MalformedFrame(
            kind,
            format!("{fault} at column {} of {} bytes", error.column(), text.len()),
        )
    })
}

/// A worker's role, and the name of the tasks that it takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[default]
    Inference,
    Download,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Inference => "inference",
            Self::Download => "download",
        })
    }
}

/// The worker's first frame.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: String,
    #[serde(default)]
    pub role: Role,
}

impl Hello {
    pub fn parse(text: &str) -> Result<Self, MalformedFrame> {
        parse("greeting", text)
    }
}

/// The node's first frame.
#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub worker_id: i64,
}

impl Welcome {
    pub fn parse(text: &str) -> Result<Self, MalformedFrame> {
        parse("welcome", text)
    }
}

#[derive(Clone, Debug)]
pub struct TaskFrame {
    pub id: String,
    pub kind: TaskKind,
    /// The frame as it arrived, so that the delegate also gets the fields that we do not know.
    frame: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TaskKind {
    Llm {
        args: String,
        output_dir: PathBuf,
    },
    Images {
        args: String,
        output_dir: PathBuf,
    },
    /// Fine-tuning, and any type that is newer than this program.
    OtherInference {
        output_dir: PathBuf,
    },
    LlmDownload {
        model: String,
    },
    ImageDownload(ImageModelName),
    OtherDownload,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageModelName {
    pub id: String,
    /// `base`, `lora` or `controlnet`.
    pub kind: String,
    pub variant: Option<String>,
}

#[derive(Deserialize)]
struct Envelope {
    task: Fields,
}

#[derive(Deserialize)]
#[serde(tag = "task_name", rename_all = "lowercase")]
enum Fields {
    Inference { task_type: u64, task_id: String, task_args: String, output_dir: PathBuf },
    Download { task_type: u64, task_id: String, model: ModelName },
}

#[derive(Deserialize)]
struct ModelName {
    id: String,
    /// These two may be anything for a language model.
    #[serde(default, rename = "type")]
    kind: Value,
    #[serde(default)]
    variant: Value,
}

impl TaskFrame {
    pub fn parse(frame: String) -> Result<Self, MalformedFrame> {
        let (id, kind) = match parse::<Envelope>("task", &frame)?.task {
            Fields::Inference { task_type: LLM, task_id, task_args, output_dir } => {
                (task_id, TaskKind::Llm { args: task_args, output_dir })
            }
            Fields::Inference { task_type: IMAGES, task_id, task_args, output_dir } => {
                (task_id, TaskKind::Images { args: task_args, output_dir })
            }
            Fields::Inference { task_id, output_dir, .. } => {
                (task_id, TaskKind::OtherInference { output_dir })
            }
            Fields::Download { task_type: LLM, task_id, model } => {
                (task_id, TaskKind::LlmDownload { model: model.id })
            }
            Fields::Download { task_type: IMAGES, task_id, model } => {
                let text =
                    |value: Value| value.as_str().filter(|it| !it.is_empty()).map(String::from);
                let (kind, variant) = (text(model.kind).unwrap_or_default(), text(model.variant));
                (task_id, TaskKind::ImageDownload(ImageModelName { id: model.id, kind, variant }))
            }
            Fields::Download { task_id, .. } => (task_id, TaskKind::OtherDownload),
        };
        Ok(Self { id, kind, frame })
    }

    /// An LLM task as a node would send it. `output_dir` must exist.
    pub fn llm(id: &str, args: &str, output_dir: &Path) -> Self {
        let kind = TaskKind::Llm { args: args.into(), output_dir: output_dir.into() };
        Self::inference(LLM, id, args, output_dir, kind)
    }

    /// An image task as a node would send it.
    pub fn images(id: &str, args: &str, output_dir: &Path) -> Self {
        let kind = TaskKind::Images { args: args.into(), output_dir: output_dir.into() };
        Self::inference(IMAGES, id, args, output_dir, kind)
    }

    fn inference(task_type: u64, id: &str, args: &str, output_dir: &Path, kind: TaskKind) -> Self {
        let frame = json!({"task": {
            "task_name": Role::Inference,
            "task_type": task_type,
            "task_id": id,
            "models": [],
            "task_args": args,
            "output_dir": output_dir.to_string_lossy(),
        }});
        Self { id: id.into(), kind, frame: frame.to_string() }
    }

    pub fn frame(&self) -> &str {
        &self.frame
    }

    pub fn role(&self) -> Role {
        if self.output_dir().is_some() { Role::Inference } else { Role::Download }
    }

    pub fn output_dir(&self) -> Option<&Path> {
        match &self.kind {
            TaskKind::Llm { output_dir, .. }
            | TaskKind::Images { output_dir, .. }
            | TaskKind::OtherInference { output_dir } => Some(output_dir),
            TaskKind::LlmDownload { .. } | TaskKind::ImageDownload(_) | TaskKind::OtherDownload => {
                None
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "lowercase")]
pub enum Outcome {
    Success,
    Error {
        /// The node searches all of it for the words of a verdict.
        traceback: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        gpu_count: Option<usize>,
    },
}

/// The worker's reply to a task.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    pub task_name: Role,
    #[serde(rename = "task_id_commitment")]
    pub task_id: String,
    pub result: Outcome,
}

impl Reply {
    pub fn parse(text: &str) -> Result<Self, MalformedFrame> {
        parse("result", text)
    }
}
