//! `verified.json`, which records the passes and differences that `verify` has seen.

use std::env;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Conditions, Features};
use crate::util::atomic_file::write_atomically;
use crate::util::text_file::{self, TextError};

const VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 64 << 20;
/// Older passes are kept so that going back to an earlier build needs no new ones.
const MAX_PASSES: usize = 1000;

#[derive(clap::Args, Clone, Debug, Default)]
pub struct RecordsOption {
    /// The file of verify's passes [default: crynux-launch/verified.json in ~/.local/state]
    #[arg(long, env = "CRYNUX_LAUNCH_RECORDS", value_name = "FILE")]
    pub records: Option<PathBuf>,
}

impl RecordsOption {
    pub fn path(&self) -> PathBuf {
        self.records.clone().unwrap_or_else(Records::default_path)
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum RecordsError {
    #[error("cannot read the records {}: {cause}", path.display())]
    Read { path: PathBuf, cause: String },
    #[error("the records {} are damaged ({cause}); delete the file and verify again", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error(
        "the records {} have format {found}, and this build knows only {VERSION}; give --records \
         another file", path.display()
    )]
    Version { path: PathBuf, found: u64 },
    #[error("cannot write the records {}: {cause}; --records chooses another file", path.display())]
    Write { path: PathBuf, cause: String },
    #[error(
        "no pass is recorded, since different results were seen under these conditions on {date}; once \
         the cause is fixed, delete that entry from \"differences\" in {}", path.display()
    )]
    Differed { path: PathBuf, date: String },
}

/// Why a task may not run natively.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Uncovered {
    #[error(transparent)]
    Records(#[from] RecordsError),
    #[error("this model has not passed verify")]
    Model,
    #[error("this model passed verify under other conditions: {}", .0.join("; "))]
    Conditions(Vec<String>),
    #[error("this model's pass of verify did not cover {0}")]
    Features(Features),
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u64,
    /// Oldest first.
    passes: Vec<Pass>,
    /// A task that agrees later does not undo one that did not.
    differences: Vec<Difference>,
}

#[derive(Serialize, Deserialize)]
struct Difference {
    date: String,
    conditions: Conditions,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Pass {
    date: String,
    conditions: Conditions,
    features: Features,
}

/// The passes as they were when loaded. A file that cannot be understood covers nothing.
#[derive(Clone, Debug)]
pub struct Records(Result<Vec<Pass>, RecordsError>);

impl Records {
    pub fn default_path() -> PathBuf {
        let given = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
        let state =
            given.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".local/state"));
        state.join("crynux-launch/verified.json")
    }

    /// Quick enough for every task, so that a new or withdrawn pass counts at once.
    pub fn load(path: &Path) -> Self {
        Self(read(path).map(|contents| contents.passes))
    }

    pub fn covers(&self, conditions: &Conditions, features: &Features) -> Result<(), Uncovered> {
        let passes = self.0.as_ref().map_err(Clone::clone)?;
        let of_model = passes.iter().rev().filter(|pass| pass.conditions.model == conditions.model);
        let (changes, nearest) = of_model
            .map(|pass| (conditions.changes_since(&pass.conditions), pass))
            .min_by_key(|(changes, _)| changes.len())
            .ok_or(Uncovered::Model)?;
        match features.without(&nearest.features) {
            _ if !changes.is_empty() => Err(Uncovered::Conditions(changes)),
            missing if !missing.is_empty() => Err(Uncovered::Features(missing)),
            _ => Ok(()),
        }
    }

    /// Fails as [`Self::add`] would, before any work goes into a pass.
    pub fn check_writable(path: &Path) -> Result<(), RecordsError> {
        update(path, |_| ())
    }

    /// Records a pass, and returns all that is now covered under `conditions`.
    pub fn add(
        path: &Path,
        conditions: &Conditions,
        features: &Features,
    ) -> Result<Features, RecordsError> {
        update(path, |Contents { passes, differences, .. }| {
            if let Some(seen) = differences.iter().find(|seen| seen.conditions == *conditions) {
                return Err(RecordsError::Differed { path: path.into(), date: seen.date.clone() });
            }
            let mut features = features.clone();
            for earlier in passes.extract_if(.., |pass| pass.conditions == *conditions) {
                features.add(&earlier.features);
            }
            passes.push(Pass {
                date: now(),
                conditions: conditions.clone(),
                features: features.clone(),
            });
            passes.drain(..passes.len().saturating_sub(MAX_PASSES));
            Ok(features)
        })?
    }

    /// Removes the pass under `conditions`, and says whether there was one.
    pub fn withdraw(path: &Path, conditions: &Conditions) -> Result<bool, RecordsError> {
        update(path, |contents| contents.withdraw(conditions))
    }

    /// Like [`Self::withdraw`], and no later pass is taken under `conditions`.
    pub fn add_difference(path: &Path, conditions: &Conditions) -> Result<bool, RecordsError> {
        update(path, |contents| {
            contents.differences.retain(|seen| seen.conditions != *conditions);
            contents.differences.push(Difference { date: now(), conditions: conditions.clone() });
            contents.withdraw(conditions)
        })
    }
}

impl Contents {
    fn withdraw(&mut self, conditions: &Conditions) -> bool {
        self.passes.extract_if(.., |pass| pass.conditions == *conditions).count() > 0
    }
}

fn now() -> String {
    chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Secs, true)
}

fn read(path: &Path) -> Result<Contents, RecordsError> {
    let damaged = |cause: String| RecordsError::Damaged { path: path.into(), cause };
    let text = match text_file::read(path, MAX_FILE_BYTES) {
        Ok(text) => text,
        Err(TextError::Io(cause)) if cause.kind() == io::ErrorKind::NotFound => {
            return Ok(Contents { version: VERSION, passes: vec![], differences: vec![] });
        }
        Err(TextError::Io(cause)) => {
            return Err(RecordsError::Read { path: path.into(), cause: cause.to_string() });
        }
        Err(other) => return Err(damaged(other.to_string())),
    };
    let json: Value = serde_json::from_str(&text).map_err(|error| damaged(error.to_string()))?;
    if let Some(found) = json["version"].as_u64().filter(|&found| found != VERSION) {
        return Err(RecordsError::Version { path: path.into(), found });
    }
    Contents::deserialize(json).map_err(|error| damaged(error.to_string()))
}

fn update<T>(path: &Path, change: impl FnOnce(&mut Contents) -> T) -> Result<T, RecordsError> {
    let failed =
        |cause: io::Error| RecordsError::Write { path: path.into(), cause: cause.to_string() };
    let _lock = lock(path).map_err(failed)?;
    let mut contents = read(path)?;
    let outcome = change(&mut contents);
    let json = serde_json::to_string_pretty(&contents);
    let json = json.expect("plain data serialises") + "\n";
    write_atomically(path, json.as_bytes()).map_err(failed)?;
    Ok(outcome)
}

/// Locks a file beside the records, since every write replaces the records file.
fn lock(path: &Path) -> io::Result<File> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    fs::create_dir_all(path.parent().unwrap_or(&path))?;
    let file = File::options().append(true).create(true).open(path.with_added_extension("lock"))?;
    file.lock()?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn conditions(model: &str, stock_version: &str) -> Conditions {
        Conditions {
            model: model.into(),
            stock_version: stock_version.into(),
            ..Default::default()
        }
    }

    fn refusal(path: &Path, conditions: &Conditions, features: &[&str]) -> Option<String> {
        let features = features.iter().copied().collect();
        Records::load(path).covers(conditions, &features).err().map(|why| why.to_string())
    }

    #[test]
    fn a_pass_covers_its_own_conditions_and_features_until_withdrawn() {
        let folder = tempfile::tempdir().unwrap();
        let (path, passed) = (folder.path().join("new/records"), conditions("a/b", "3.5.0"));
        assert!(refusal(&path, &passed, &[]).unwrap().contains("has not passed"));
        for feature in ["greedy", "tools"] {
            Records::add(&path, &passed, &Features::from_iter([feature])).unwrap();
        }
        assert_eq!(refusal(&path, &passed, &["greedy", "tools"]), None);
        assert!(refusal(&path, &passed, &["beams", "tools"]).unwrap().ends_with("cover beams"));
        let updated = refusal(&path, &conditions("a/b", "3.5.1"), &["greedy"]).unwrap();
        assert!(updated.ends_with("conditions: stock version 3.5.0, now 3.5.1"), "{updated}");
        assert!(refusal(&path, &conditions("a/c", "3.5.0"), &["greedy"]).is_some());

        assert!(Records::withdraw(&path, &passed).unwrap());
        assert!(refusal(&path, &passed, &["greedy"]).is_some());
    }

    #[test]
    fn a_file_of_release_0_1_0_is_kept_whole_beside_a_new_pass() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("records");
        let released = include_str!("../../../../tests/fixtures/verified-0.1.0.json");
        fs::write(&path, released).unwrap();
        Records::check_writable(&path).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), released);

        let old = read(&path).unwrap().passes.remove(0).conditions;
        let new = Conditions { mode: format!("{} (GPU-a, GPU-b, GPU-c)", old.mode), ..old.clone() };
        assert!(refusal(&path, &new, &["greedy"]).unwrap().contains("other conditions: mode"));
        Records::add(&path, &new, &Features::from_iter(["greedy"])).unwrap();
        assert_eq!([&old, &new].map(|it| refusal(&path, it, &["greedy"])), [None, None]);
        let differed = read(&path).unwrap().differences.remove(0).conditions;
        Records::add(&path, &differed, &Features::default()).unwrap_err();
    }

    #[test]
    fn every_condition_counts() {
        let all = serde_json::to_value(Conditions::default()).unwrap();
        for key in all.as_object().unwrap().keys() {
            let mut changed = all.clone();
            changed[key] = "other".into();
            let changed = Conditions::deserialize(changed).unwrap();
            assert_eq!(changed.changes_since(&Conditions::default()).len(), 1, "{key}");
        }
    }

    #[test]
    fn a_file_that_is_not_understood_covers_nothing_and_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let (path, passed) = (folder.path().join("records"), conditions("a/b", "3.5.0"));
        Records::add(&path, &passed, &Features::default()).unwrap();
        let good = fs::read_to_string(&path).unwrap();
        for (text, cause) in [
            (good.replace("\"version\": 1", "\"version\": 2"), "format 2"),
            (good.replace("\"driver\"", "\"other\""), "damaged"),
            (good[..good.len() / 2].into(), "damaged"),
            ("[]".into(), "damaged"),
        ] {
            fs::write(&path, &text).unwrap();
            assert!(refusal(&path, &passed, &[]).unwrap().contains(cause), "{text}");
            Records::add(&path, &passed, &Features::default()).unwrap_err();
            assert_eq!(fs::read_to_string(&path).unwrap(), text);
        }
    }

    #[test]
    fn writers_at_the_same_time_lose_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("records");
        let all: Vec<_> = (0..12).map(|model| conditions(&model.to_string(), "3.5.0")).collect();
        std::thread::scope(|scope| {
            for passed in &all {
                scope.spawn(|| Records::add(&path, passed, &Features::default()).unwrap());
            }
        });
        assert!(all.iter().all(|passed| refusal(&path, passed, &[]).is_none()));
    }
}
