//! `verified.json`, which records the passes and differences that `verify` and `node` have seen.

use std::env;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::tally::{Agreement, Tally, Timing};
use super::{Conditions, Features};
use crate::util::atomic_file::write_atomically;
use crate::util::text_file::{self, TextError};

const VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 64 << 20;
/// Older passes are kept so that going back to an earlier build needs no new ones.
const MAX_PASSES: usize = 1000;
const MAX_TALLIES: usize = 32;

#[derive(clap::Args, Clone, Debug, Default)]
pub struct RecordsOption {
    /// The file of passes [default: crynux-launch/verified.json in ~/.local/state]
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
    #[error("this model has not passed verification")]
    Model,
    #[error("this model passed verification under other conditions: {}", .0.join("; "))]
    Conditions(Vec<String>),
    #[error("this model's pass does not cover {0}")]
    Features(Features),
    #[error("this model's results differed from the stock worker's on {0}")]
    Differed(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Contents {
    version: u64,
    /// Oldest first.
    passes: Vec<Pass>,
    /// A task that agrees later does not undo one that did not.
    differences: Vec<Difference>,
    /// The least recently changed first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    tallies: Vec<Tally>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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

/// The records as they were when loaded. A file that cannot be understood covers nothing.
#[derive(Clone, Debug)]
pub struct Records(Result<Contents, RecordsError>);

impl Records {
    pub fn default_path() -> PathBuf {
        let given = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
        let state =
            given.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".local/state"));
        state.join("crynux-launch/verified.json")
    }

    /// Quick enough for every task, so that a new or withdrawn pass counts at once.
    pub fn load(path: &Path) -> Self {
        Self(read(path))
    }

    pub fn covers(&self, conditions: &Conditions, features: &Features) -> Result<(), Uncovered> {
        let contents @ Contents { passes, .. } = self.0.as_ref().map_err(Clone::clone)?;
        if let Some(date) = contents.date_of_difference(conditions) {
            return Err(Uncovered::Differed(date.into()));
        }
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

    /// Like [`Self::covers`], but a task that has itself agreed needs no pass.
    pub fn covers_task(&self, conditions: &Conditions, task: &Agreement) -> Result<(), Uncovered> {
        match self.tally(conditions) {
            Some(tally) if tally.has_task(task) => Ok(()),
            _ => self.covers(conditions, &task.features),
        }
    }

    pub fn tally(&self, conditions: &Conditions) -> Option<&Tally> {
        self.0.as_ref().ok()?.tallies.iter().find(|tally| tally.conditions == *conditions)
    }

    /// The records as they would be if these tasks agreed too.
    pub fn assuming<'a>(
        &self,
        conditions: &Conditions,
        tasks: impl IntoIterator<Item = &'a Agreement>,
        needed_tokens: usize,
    ) -> Self {
        Self(self.0.clone().map(|mut contents| {
            tasks
                .into_iter()
                .for_each(|task| drop(contents.agree(conditions, task, needed_tokens)));
            contents
        }))
    }

    /// Counts a task that has got the stock worker's result, and returns the features that pass
    /// only now.
    pub fn add_agreement(
        path: &Path,
        conditions: &Conditions,
        task: &Agreement,
        needed_tokens: usize,
    ) -> Result<Features, RecordsError> {
        update(path, |contents| contents.agree(conditions, task, needed_tokens))
    }

    pub fn add_timing(
        path: &Path,
        conditions: &Conditions,
        timing: Timing,
    ) -> Result<(), RecordsError> {
        update(path, |contents| contents.tally(conditions).add_timing(timing))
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
        update(path, |contents| match contents.date_of_difference(conditions) {
            Some(date) => Err(RecordsError::Differed { path: path.into(), date: date.into() }),
            None => Ok(contents.pass(conditions, features.clone())),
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
    fn date_of_difference(&self, conditions: &Conditions) -> Option<&str> {
        Some(&self.differences.iter().find(|seen| seen.conditions == *conditions)?.date)
    }

    fn pass(&mut self, conditions: &Conditions, mut features: Features) -> Features {
        for earlier in self.passes.extract_if(.., |pass| pass.conditions == *conditions) {
            features.add(&earlier.features);
        }
        let pass = Pass { date: now(), conditions: conditions.clone(), features: features.clone() };
        self.passes.push(pass);
        self.passes.drain(..self.passes.len().saturating_sub(MAX_PASSES));
        features
    }

    fn tally(&mut self, conditions: &Conditions) -> &mut Tally {
        let known = self.tallies.extract_if(.., |tally| tally.conditions == *conditions).last();
        self.tallies.drain(..self.tallies.len().saturating_sub(MAX_TALLIES - 1));
        self.tallies.push_mut(known.unwrap_or_else(|| Tally::new(conditions.clone())))
    }

    fn agree(
        &mut self,
        conditions: &Conditions,
        task: &Agreement,
        needed_tokens: usize,
    ) -> Features {
        if self.date_of_difference(conditions).is_some() {
            return Features::default();
        }
        let earlier = self.passes.iter().find(|pass| pass.conditions == *conditions);
        let earlier = earlier.map(|pass| pass.features.clone());
        let tally = self.tally(conditions);
        tally.count(task, needed_tokens);
        let new = match earlier {
            Some(earlier) => tally.passed_features(needed_tokens).without(&earlier),
            None if tally.tokens() >= needed_tokens => tally.passed_features(needed_tokens),
            None => Features::default(),
        };
        if !new.is_empty() {
            self.pass(conditions, new.clone());
        }
        new
    }

    fn withdraw(&mut self, conditions: &Conditions) -> bool {
        self.tallies.retain(|tally| tally.conditions != *conditions);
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
            let (passes, differences, tallies) = Default::default();
            return Ok(Contents { version: VERSION, passes, differences, tallies });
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
mod tests;
