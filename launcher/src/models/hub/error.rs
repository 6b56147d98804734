use std::io;
use std::path::{Path, PathBuf};

use ureq::http::StatusCode;

use crate::util::units::Bytes;

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("the model {0:?} is neither a folder nor a hub id such as Qwen/Qwen3-8B")]
    Malformed(String),
    #[error("the model {0:?} is a file; give the folder that holds config.json and the weights")]
    NotAFolder(String),
    #[error("there is no folder {model}, and the hub shows no such model ({status}); {advice}")]
    NotFound { model: String, status: u16, advice: String },
    #[error("the hub denies access to {0}; accept the model's terms on its page, and {1}")]
    Denied(String, &'static str),
    #[error(
        "the hub no longer has {model} at commit {commit}; delete {} to get the current one",
        folder.display()
    )]
    CommitGone { model: String, commit: String, folder: PathBuf },
    #[error("{model} has no {file} on the hub")]
    NoFile { model: String, file: String },
    #[error(
        "{model} is not in the cache {} ({lack}), and the hub is not asked while offline; \
         download it first",
        cache.display()
    )]
    NotCached { model: String, cache: PathBuf, lack: String },
    #[error("{model} has no safetensors weights{found}; no other format is supported")]
    NoSafetensors { model: String, found: String },
    #[error("{0} has several LoRA files, such as {1:?}; name the one to use")]
    SeveralLoras(String, String),
    #[error("weights are not fetched from a web address; download the file and give its path")]
    Address,
    #[error("cannot use {}: {problem}", path.display())]
    Index { path: PathBuf, problem: String },
    #[error(
        "cannot get {what} from {endpoint}: {cause}; check the connection and any proxy, then \
         run again (downloads resume)"
    )]
    Network { what: String, endpoint: String, cause: String },
    #[error("cannot get {what} from {endpoint}, which answers {status}; {advice}")]
    Busy { what: String, endpoint: String, status: StatusCode, advice: String },
    #[error("the hub's answer about {what} {problem}; check HF_ENDPOINT and any proxy")]
    BadAnswer { what: String, problem: &'static str },
    #[error(
        "{0} arrived with the wrong checksum twice and was discarded; check any proxy or mirror"
    )]
    Corrupt(String),
    #[error("{} is damaged (its checksum is not the hub's), and {remedy}", path.display())]
    Damaged { path: PathBuf, remedy: String },
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error(
        "{model} needs {needed} more, but the disk of {} has {free} free; make room, or choose \
         another cache with --cache-dir",
        folder.display()
    )]
    NoRoom { model: String, folder: PathBuf, needed: Bytes, free: Bytes },
    #[error("another process holds {} but has stopped downloading; end it", .0.display())]
    Locked(PathBuf),
    #[error("cannot write {}: {cause}; --cache-dir chooses another cache", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("{0}")]
    Setting(&'static str),
}

impl HubError {
    /// Whether the model is malformed or not there for this user, as opposed to there but unusable
    /// or out of reach.
    pub fn is_absent(&self) -> bool {
        use HubError::*;
        matches!(
            self,
            Malformed(_)
                | NotAFolder(_)
                | Address
                | NotFound { .. }
                | Denied(..)
                | CommitGone { .. }
                | NoFile { .. }
                | NotCached { .. }
        )
    }

    pub(super) fn writing(path: &Path) -> impl Fn(io::Error) -> HubError + Copy {
        move |cause| HubError::Write { path: path.into(), cause }
    }
}
