//! Why a model cannot be found, downloaded or read from the cache.

use std::io;
use std::path::{Path, PathBuf};

use ureq::http::StatusCode;

use crate::models::gguf::GgufError;
use crate::util::units::Bytes;

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("the model {0:?} is neither a folder nor a hub id such as Qwen/Qwen3-8B")]
    Malformed(String),
    #[error("the model {0:?} is a file; give the folder that holds config.json and the weights")]
    NotAFolder(String),
    #[error("there is no folder {model}, and the hub shows no such model ({status}); {advice}")]
    RepoNotFound { model: String, status: u16, advice: String },
    #[error("the hub denies access to {0}; accept the model's terms on its page, and {1}")]
    AccessDenied(String, &'static str),
    #[error("the revision {0:?} is not a commit, or the name of a branch or tag")]
    MalformedRevision(String),
    #[error("{option} is only for a model on the hub, and {path} is a local path")]
    HasNoRevisions { option: &'static str, path: String },
    #[error("the hub has no commit, branch or tag {revision} of {model}")]
    RevisionNotFound { model: String, revision: String },
    #[error("the hub no longer has {model} at commit {commit}; `{update}` gets the current one")]
    CommitGone { model: String, commit: String, update: String },
    #[error("the files of {0} are still being checked")]
    Unchecked(String),
    #[error("{model} has no {file} on the hub")]
    FileNotFound { model: String, file: String },
    #[error(
        "{model} is not in the cache {} ({detail}), and nothing is downloaded while offline; \
         download it first",
        cache.display()
    )]
    NotCached { model: String, cache: PathBuf, detail: String },
    #[error("{model} has no safetensors weights{found}; the only other format that runs is GGUF")]
    NoSafetensors { model: String, found: String },
    #[error("{model} has only GGUF files; choose one as in {model}:{example}, from {tags}")]
    NeedsTag { model: String, example: String, tags: String, has_config: bool },
    #[error("{model} has no GGUF file for {tag}; it has {tags}")]
    UnknownTag { model: String, tag: String, tags: String },
    #[error("{model} has several GGUF files for {tag}; after the colon, name one of {files}")]
    AmbiguousTag { model: String, tag: String, files: String },
    #[error("{model} has no GGUF files; name it without :{tag}")]
    NoGguf { model: String, tag: String },
    #[error("there is no file {}; a GGUF model on the hub is named as in owner/repo:Q4_K_M", .0.display())]
    NoGgufFile(PathBuf),
    #[error("{} holds several GGUF models; give the path of one of {files}", folder.display())]
    SeveralGgufs { folder: PathBuf, files: String },
    #[error(
        "{0} is a GGUF model, which a Crynux task cannot use; `run --prompt` and `serve` run it"
    )]
    GgufForTask(String),
    #[error(transparent)]
    Gguf(#[from] GgufError),
    #[error("{0} has several LoRA files, such as {1:?}; name the one to use")]
    SeveralLoras(String, String),
    #[error("weights are not fetched from a web address; download the file and give its path")]
    UrlUnsupported,
    #[error("cannot use {}: {problem}", path.display())]
    BadIndex { path: PathBuf, problem: String },
    #[error(
        "cannot get {what} from {endpoint}: {cause}; check the connection and any proxy, then \
         run again (downloads resume)"
    )]
    Network { what: String, endpoint: String, cause: String },
    #[error("cannot get {what} from {endpoint}, which returned {status}; {advice}")]
    Throttled { what: String, endpoint: String, status: StatusCode, advice: String },
    #[error("the hub's response for {what} {problem}; check HF_ENDPOINT and any proxy")]
    BadResponse { what: String, problem: &'static str },
    #[error(
        "{0} arrived with the wrong checksum twice and was discarded; check any proxy or mirror"
    )]
    ChecksumMismatch(String),
    #[error("{} is damaged (its checksum is not the hub's), and {remedy}", path.display())]
    Damaged { path: PathBuf, remedy: String },
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error(
        "{model} needs {needed} more, but the disk of {} has {free} free; make room, or choose \
         another cache with --cache-dir",
        folder.display()
    )]
    NoSpace { model: String, folder: PathBuf, needed: Bytes, free: Bytes },
    #[error("another process holds {} but has stopped downloading; stop that process", .0.display())]
    Locked(PathBuf),
    #[error("cannot write {}: {cause}; --cache-dir chooses another cache", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("{0}")]
    Setting(&'static str),
}

impl HubError {
    /// Whether the model's name is malformed or this user cannot see such a model, as opposed to a
    /// model that exists but is unusable or unreachable.
    pub fn is_not_found(&self) -> bool {
        use HubError::*;
        matches!(
            self,
            Malformed(_)
                | NotAFolder(_)
                | GgufForTask(_)
                | NeedsTag { has_config: false, .. }
                | UrlUnsupported
                | RepoNotFound { .. }
                | AccessDenied(..)
                | MalformedRevision(_)
                | RevisionNotFound { .. }
                | CommitGone { .. }
                | FileNotFound { .. }
                | NotCached { .. }
        )
    }

    pub(super) fn write_failed(path: &Path) -> impl Fn(io::Error) -> HubError + Copy {
        move |cause| HubError::Write { path: path.into(), cause }
    }
}
