use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("the model {0:?} is neither a folder nor a hub id such as Qwen/Qwen3-8B")]
    Malformed(String),
    #[error("the model {0:?} is a file; give the folder that holds config.json and the weights")]
    NotAFolder(String),
    #[error(
        "there is no folder {0} and no such model on the hub; check the spelling, and set \
         HF_TOKEN if it is private"
    )]
    NotFound(String),
    #[error(
        "the hub denies access to {0}; check the spelling, accept the model's terms on its page, \
         and set HF_TOKEN"
    )]
    Denied(String),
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
    #[error("the hub's answer about {what} {problem}; check HF_ENDPOINT and any proxy")]
    BadAnswer { what: String, problem: &'static str },
    #[error(
        "{0} arrived with the wrong checksum twice and was discarded; check any proxy or mirror"
    )]
    Corrupt(String),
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
                | NotFound(_)
                | Denied(_)
                | CommitGone { .. }
                | NoFile { .. }
                | NotCached { .. }
        )
    }

    pub(super) fn writing(path: &Path) -> impl Fn(io::Error) -> HubError + Copy {
        move |cause| HubError::Write { path: path.into(), cause }
    }
}
