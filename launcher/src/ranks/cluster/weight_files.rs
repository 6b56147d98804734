//! Finds a follower's own copies of the weight files that the leader names.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};

use crynux_protocol::message::Command;
use crynux_protocol::weights::{StampedFile, Weights};

use crate::models::gguf::file_names::is_gguf;
use crate::models::hub::{self, FetchScope, GgufFiles, HubError, HubOptions};
use crate::util::digests::{self, UnreadableFile};

/// The id and the files of a load command that reads any: the model's, and then those of the rank's
/// drafter.
pub fn files_to_load(command: &mut Command) -> Option<(u64, Vec<&mut StampedFile>)> {
    let (load_id, weights, drafter) = match command {
        Command::Load(request) => {
            let drafts =
                request.plan.ranks.get(request.rank).is_some_and(|it| it.drafter.is_some());
            (request.load_id, &mut request.weights, request.drafter.as_mut().filter(|_| drafts))
        }
        Command::LoadPipeline(request) => (request.load_id, &mut request.weights, None),
        _ => return None,
    };
    let all = [weights].into_iter().chain(drafter.map(|drafter| &mut drafter.weights));
    let files = Vec::from_iter(all.flat_map(|weights| match weights {
        Weights::Checkpoint(checkpoint) => checkpoint.files.as_mut_slice(),
        Weights::Random => &mut [],
    }));
    (!files.is_empty()).then_some((load_id, files))
}

/// Copies of [`files_to_load`].
pub fn listed_files(command: &mut Command) -> Option<(u64, Vec<StampedFile>)> {
    let (load_id, files) = files_to_load(command)?;
    Some((load_id, files.into_iter().map(|file| file.clone()).collect()))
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

/// The folder for each model and commit of a load, so that an unreachable hub is tried only once.
type Fetched = BTreeMap<(String, String), PathBuf>;

impl FileResolver {
    pub fn local_copies(&self, theirs: &[StampedFile]) -> Result<Vec<StampedFile>, String> {
        let mut fetched = Fetched::new();
        let local_copy = |theirs: &StampedFile| {
            let path = self.find(&theirs.path, &mut fetched)?;
            hub::check_file(&path, &self.hub).map_err(|error| error.to_string())?;
            StampedFile::now(&path).map_err(|error| UnreadableFile::at(&path)(error).to_string())
        };
        theirs.iter().map(local_copy).collect()
    }

    /// Looks in this machine's `--model` folder or cache, then at the same path, then on the hub.
    fn find(&self, theirs: &Path, fetched: &mut Fetched) -> Result<PathBuf, String> {
        if let Some(own) = self.own_gguf(theirs).map_err(|error| error.to_string())? {
            return Ok(own);
        }
        let renamed = self.names.iter().find_map(|(their_name, own_name)| {
            let folder = Some(Path::new(own_name)).filter(|it| it.is_dir())?;
            Some(folder.join(theirs.strip_prefix(their_name).ok()?))
        });
        if let Some(own) = renamed {
            return Ok(own);
        }
        let Some(CachePath { id, commit, in_cache, in_snapshot }) = CachePath::parse(theirs) else {
            return Ok(theirs.into());
        };
        let cached = self.hub.cache().map_err(|error| error.to_string())?.join(in_cache);
        if let Some(own) = [cached.clone(), theirs.into()].into_iter().find(|file| file.exists()) {
            return Ok(own);
        }
        if let Some(name) = in_snapshot.to_str().filter(|name| is_gguf(name)) {
            let fetch = |model: &str, hub: &HubOptions| {
                let paths = GgufFiles::find(model, hub)?.map(GgufFiles::fetch).transpose()?;
                Ok(paths.and_then(|all| all.into_iter().nth(hub::gguf_part(theirs).0)))
            };
            let own = self.fetch(&format!("{id}:{name}"), &commit, fetch)?;
            return Ok(own.unwrap_or(cached));
        }
        let folder = match fetched.entry((id, commit)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let fetch = |id: &str, hub: &HubOptions| hub::fetch(id, FetchScope::Model, hub);
                let folder = self.fetch(&new.key().0, &new.key().1, fetch)?;
                new.insert(folder)
            }
        };
        Ok(folder.join(in_snapshot))
    }

    /// The same part of the local GGUF model that this machine names in place of the leader's.
    fn own_gguf(&self, theirs: &Path) -> Result<Option<PathBuf>, HubError> {
        let (part, first) = hub::gguf_part(theirs);
        let repo = CachePath::parse(theirs).map(|it| format!("{}:", it.id));
        let is_of = |name: &String| {
            theirs.starts_with(name)
                || hub::gguf_part(name.as_ref()).1 == first
                || repo.as_ref().is_some_and(|repo| name.starts_with(repo))
        };
        let mut names = self.names.iter().filter(|(their_name, _)| is_of(their_name));
        // Several tags of one repository cannot be told apart by a file's path.
        match (names.next(), names.next()) {
            (Some((_, own)), None) if Path::new(own).exists() => {
                Ok(GgufFiles::find(own, &self.hub)?.and_then(|it| it.paths().get(part).cloned()))
            }
            _ => Ok(None),
        }
    }

    /// Fetches the leader's commit. Failing that, a commit that is cached here may have the same
    /// weights, which the digests then show.
    fn fetch<T>(
        &self,
        id: &str,
        commit: &str,
        fetch: impl Fn(&str, &HubOptions) -> Result<T, HubError>,
    ) -> Result<T, String> {
        let leaders = HubOptions { revision: Some(commit.into()), ..self.hub.clone() };
        let cached = HubOptions { offline: true, ..self.hub.clone() };
        fetch(id, &leaders).or_else(|error| {
            fetch(id, &cached).map_err(|_| {
                let command = format!("crynux-launch download {id} --revision {commit}");
                format!("it lacks {id}, which `{command}` fetches there ({error})")
            })
        })
    }
}

/// The path of a file in a cache's snapshot.
struct CachePath {
    id: String,
    commit: String,
    in_cache: PathBuf,
    in_snapshot: PathBuf,
}

impl CachePath {
    fn parse(file: &Path) -> Option<Self> {
        let parts: Vec<_> = file.iter().collect();
        (0..parts.len().saturating_sub(3)).rev().find_map(|at| {
            let id = parts[at].to_str()?.strip_prefix("models--")?.replace("--", "/");
            let commit = parts[at + 2].to_str()?.into();
            let below = |skipped: usize| parts[at + skipped..].iter().collect();
            let path = Self { id, commit, in_cache: below(0), in_snapshot: below(3) };
            (parts[at + 1] == "snapshots").then_some(path)
        })
    }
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
        let find = |path: &str| resolver.find(Path::new(path), &mut Fetched::new());

        assert_eq!(find("/data/llm/a.safetensors"), Ok(cache.path().join("a.safetensors")));
        assert_eq!(find("/data/llm2/a.safetensors"), Ok("/data/llm2/a.safetensors".into()));
        assert_eq!(find(&format!("/elsewhere/hub/{cached}")), Ok(cache.path().join(cached)));
        let lacking = find("/elsewhere/models--org--other/snapshots/abc/x").unwrap_err();
        assert!(lacking.contains("it lacks org/other"), "{lacking}");
        assert!(lacking.contains("download org/other --revision abc`"), "{lacking}");
    }

    #[test]
    fn without_the_hub_a_followers_own_commit_is_offered_for_the_digests_to_judge() {
        let (cache, own, leaders) = (tempfile::tempdir().unwrap(), "a".repeat(40), "b".repeat(40));
        let snapshot = cache.path().join("models--org--llm/snapshots").join(&own);
        std::fs::create_dir_all(&snapshot).unwrap();
        for name in ["config.json", "tokenizer.json", "model.safetensors"] {
            std::fs::write(snapshot.join(name), "{}").unwrap();
        }
        let (cache_dir, revision) = (Some(cache.path().into()), Some(own));
        let hub = HubOptions { cache_dir, revision, offline: true, ..Default::default() };
        let theirs = format!("/elsewhere/models--org--llm/snapshots/{leaders}/model.safetensors");
        let found = FileResolver { names: vec![], hub }.find(theirs.as_ref(), &mut Fetched::new());
        assert_eq!(found, Ok(snapshot.join("model.safetensors")));
    }
}
