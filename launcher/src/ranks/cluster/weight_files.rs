//! Finds a follower's own copies of the weight files that the leader names.

use std::path::{Path, PathBuf};

use crynux_protocol::message::Command;
use crynux_protocol::weights::{StampedFile, Weights};

use crate::models::hub::{self, FetchScope, HubOptions};
use crate::util::digests::{self, UnreadableFile};

/// The id and the files of a load command that reads any.
pub fn files_to_load(command: &mut Command) -> Option<(u64, &mut Vec<StampedFile>)> {
    let (load_id, weights) = match command {
        Command::Load(request) => (request.load_id, &mut request.weights),
        Command::LoadPipeline(request) => (request.load_id, &mut request.weights),
        _ => return None,
    };
    match weights {
        Weights::Checkpoint(checkpoint) => Some((load_id, &mut checkpoint.files)),
        Weights::Random => None,
    }
}

/// Fails for a file that has changed, since ranks may hold its earlier contents.
pub fn digests(files: &[StampedFile]) -> Result<Vec<String>, String> {
    let digest = |file: &StampedFile| {
        let digest = digests::portable(&file.path)?;
        file.check().map(|()| digest).map_err(UnreadableFile::at(&file.path))
    };
    files.iter().map(|file| digest(file).map_err(|error| error.to_string())).collect()
}

#[derive(Clone)]
pub struct FileResolver {
    /// The leader's and this machine's name for each model.
    pub names: Vec<(String, String)>,
    pub hub: HubOptions,
}

impl FileResolver {
    pub fn local_copy(&self, theirs: &StampedFile) -> Result<StampedFile, String> {
        let path = self.find(&theirs.path)?;
        hub::check_file(&path, &self.hub).map_err(|error| error.to_string())?;
        StampedFile::now(&path).map_err(|error| UnreadableFile::at(&path)(error).to_string())
    }

    /// Looks in this machine's `--model` folder or cache, then at the same path, then on the hub.
    fn find(&self, theirs: &Path) -> Result<PathBuf, String> {
        let renamed = self.names.iter().find_map(|(their_name, own_name)| {
            let folder = Some(Path::new(own_name)).filter(|it| it.is_dir())?;
            Some(folder.join(theirs.strip_prefix(their_name).ok()?))
        });
        if let Some(own) = renamed {
            return Ok(own);
        }
        let Some((id, in_cache, in_snapshot)) = parse_cache_path(theirs) else {
            return Ok(theirs.into());
        };
        let cached = self.hub.cache().map_err(|error| error.to_string())?.join(in_cache);
        if let Some(own) = [cached, theirs.into()].into_iter().find(|file| file.exists()) {
            return Ok(own);
        }
        // The download may be of another commit. The digests then show whether that matters.
        let folder = hub::fetch(&id, FetchScope::Model, &self.hub);
        folder.map(|folder| folder.join(in_snapshot)).map_err(|error| {
            format!("it lacks {id}, which `crynux-launch download` fetches there ({error})")
        })
    }
}

/// The model's id, and the file's path below the cache and below its snapshot.
fn parse_cache_path(file: &Path) -> Option<(String, PathBuf, PathBuf)> {
    let parts: Vec<_> = file.iter().collect();
    (0..parts.len().saturating_sub(3)).rev().find_map(|at| {
        let id = parts[at].to_str()?.strip_prefix("models--")?.replace("--", "/");
        let below = |skipped: usize| parts[at + skipped..].iter().collect();
        (parts[at + 1] == "snapshots").then(|| (id, below(0), below(3)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_looked_for_under_this_machines_own_names() {
        let cache = tempfile::tempdir().unwrap();
        let cached = "models--org--llm/snapshots/abc/model.safetensors";
        std::fs::create_dir_all(cache.path().join(cached)).unwrap();
        let hub = HubOptions {
            cache_dir: Some(cache.path().into()),
            offline: true,
            ..Default::default()
        };
        let names = [("/data/llm", cache.path().to_str().unwrap()), ("/data/llm2", "org/llm")];
        let resolver =
            FileResolver { names: names.map(|it| (it.0.into(), it.1.into())).into(), hub };
        let find = |path: &str| resolver.find(Path::new(path));

        assert_eq!(find("/data/llm/a.safetensors"), Ok(cache.path().join("a.safetensors")));
        assert_eq!(find("/data/llm2/a.safetensors"), Ok("/data/llm2/a.safetensors".into()));
        assert_eq!(find(&format!("/elsewhere/hub/{cached}")), Ok(cache.path().join(cached)));
        let lacking = find("/elsewhere/models--org--other/snapshots/abc/x").unwrap_err();
        assert!(lacking.contains("it lacks org/other"), "{lacking}");
    }
}
