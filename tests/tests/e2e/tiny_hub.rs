//! A hub on loopback that publishes the tiny models as `MAKER/NAME`, such as `vision/NAME`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crynux_tests::{Launch, Tiny};
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::node::web::{Answer, Web};

/// The head of `main`.
pub const COMMIT: &str = "0123456789012345678901234567890123456789";
/// The commit of the tag `old`, which has the same files.
pub const OLD_COMMIT: &str = "abcdefabcdefabcdefabcdefabcdefabcdefabcd";
/// Every pipeline lists these, and fails whoever asks for them.
const UNWANTED: [&str; 3] = ["pytorch_model.bin", "onnx/model.safetensors", "unet/model.bin"];

pub struct TinyHub {
    pub web: Web,
    home: TempDir,
}

impl TinyHub {
    pub fn start() -> Self {
        let answer = |path: &str| answer(path).unwrap_or(("404 Not Found".into(), vec![]));
        Self::of(Web::start(answer))
    }

    /// For a server that publishes other models.
    pub fn of(web: Web) -> Self {
        Self { web, home: tempfile::tempdir().unwrap() }
    }

    /// It starts empty.
    pub fn cache(&self) -> PathBuf {
        self.home.path().join("huggingface")
    }

    pub fn snapshot(&self, model: &str) -> PathBuf {
        self.cache().join(format!("models--{}/snapshots/{COMMIT}", model.replace('/', "--")))
    }

    /// Has `launch` use this hub and its cache.
    pub fn serving(&self, launch: Launch) -> Launch {
        (launch.env("HF_ENDPOINT", format!("http://{}", self.web.address)))
            .env("no_proxy", "127.0.0.1")
            .env("HF_HUB_OFFLINE", "")
            .env("CRYNUX_LAUNCH_OFFLINE", "")
            .env("CRYNUX_LAUNCH_CACHE_DIR", self.cache())
            .env("cw_data_dir__models__huggingface", self.cache())
    }

    /// The names of the files that have been sent, each as often as it was.
    pub fn sent(&self, ending: &str) -> Vec<String> {
        let name = |request: &String| {
            let (_, name) = request.strip_prefix("GET ")?.split_once(&format!("/{COMMIT}/"))?;
            name.ends_with(ending).then(|| name.to_owned())
        };
        let mut names: Vec<_> = self.web.requests().iter().filter_map(name).collect();
        names.sort();
        names
    }
}

fn answer(path: &str) -> Option<Answer> {
    let listed = path.strip_prefix("/api/models");
    let [_, maker, name, rest] = listed.unwrap_or(path).splitn(4, '/').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let maker = ["diffusion", "fixtures", "vision"].into_iter().find(|known| *known == maker)?;
    let folder = Some(Tiny::made_by(maker).model(name)).filter(|folder| folder.is_dir())?;
    let (revision, name) = rest.split_once('/')?.1.split_once(['/', '?'])?;
    let commit = match revision {
        "main" | COMMIT => COMMIT,
        "old" | OLD_COMMIT => OLD_COMMIT,
        _ => return None,
    };
    if listed.is_some() {
        let unwanted = UNWANTED.into_iter().filter(|_| folder.join("model_index.json").exists());
        let names = tree(&folder).into_iter().chain(unwanted.map(String::from));
        let entry = |name: String| {
            let size = folder.join(&name).metadata().map_or(0, |file| file.len());
            json!({"rfilename": name, "size": size, "blobId": COMMIT})
        };
        let listing = json!({"sha": commit, "siblings": names.map(entry).collect::<Vec<_>>()});
        return Some(("200 OK".into(), listing.to_string().into()));
    }
    let bytes = fs::read(folder.join(name)).ok()?;
    Some((format!("200 OK\r\netag: \"{:x}\"", Sha256::digest(&bytes)), bytes))
}

/// The files at any depth.
pub fn tree(folder: &Path) -> BTreeSet<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let within = |name: String| match folder.join(&name) {
        inner if inner.is_dir() => tree(&inner).iter().map(|it| format!("{name}/{it}")).collect(),
        _ => vec![name],
    };
    names.map(|name| name.into_string().unwrap()).flat_map(within).collect()
}
