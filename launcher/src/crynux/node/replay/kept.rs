//! The delegated tasks that wait for their replay, a file each, since the node often restarts its
//! worker. They hold users' prompts, so only their owner can read them.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::crynux::verify::{Agreement, Conditions, Score};
use crate::util::text_file;

const VERSION: u64 = 1;
const PREFIX: &str = "kept-task-";
const MAX_TASKS: usize = 256;
const MAX_BYTES: u64 = 64 << 20;
const MAX_AGE: Duration = Duration::from_secs(24 * 60 * 60);

/// What the stock worker made of a task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    pub conditions: Conditions,
    pub agreement: Agreement,
    pub score: Score,
    pub stock_time: Duration,
    /// Whether that time is without loading.
    pub was_loaded: bool,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u64,
    evidence: Evidence,
    frame: String,
}

#[derive(Clone)]
pub struct KeptTask {
    pub evidence: Evidence,
    path: PathBuf,
    bytes: u64,
    kept_at: SystemTime,
}

impl KeptTask {
    /// The frame in which the node sent it.
    pub fn frame(&self) -> Option<String> {
        read(&self.path).map(|contents| contents.frame)
    }

    pub fn is(&self, other: &Self) -> bool {
        self.path == other.path
    }
}

pub struct KeptTasks {
    folder: PathBuf,
    /// Oldest first.
    tasks: Vec<KeptTask>,
}

impl KeptTasks {
    /// Deletes the files that a kill has cut short, or that have another format.
    pub fn open(folder: PathBuf) -> Self {
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let ours = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX));
        let load = |entry: fs::DirEntry| {
            let (path, file) = (entry.path(), entry.metadata().ok()?);
            let Some(Contents { evidence, .. }) = read(&path) else {
                remove(&path);
                return None;
            };
            Some(KeptTask { evidence, path, bytes: file.len(), kept_at: file.modified().ok()? })
        };
        let mut tasks: Vec<_> = ours.filter_map(load).collect();
        tasks.sort_by_key(|task| task.kept_at);
        Self { folder, tasks }
    }

    pub fn iter(&self) -> impl Iterator<Item = &KeptTask> {
        self.tasks.iter()
    }

    pub fn under<'a>(&'a self, conditions: &'a Conditions) -> impl Iterator<Item = &'a KeptTask> {
        self.iter().filter(move |task| task.evidence.conditions == *conditions)
    }

    /// The oldest tasks make room for it.
    pub fn add(&mut self, evidence: Evidence, frame: &str) -> io::Result<()> {
        let contents = Contents { version: VERSION, evidence, frame: frame.into() };
        let json = serde_json::to_vec(&contents)?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        // It is created with mode 0600, and is deleted if it cannot be written whole.
        let mut file =
            tempfile::Builder::new().prefix(PREFIX).suffix(".json").tempfile_in(&self.folder)?;
        file.write_all(&json)?;
        let (path, bytes) = (file.keep()?.1, json.len() as u64);
        self.tasks.push(KeptTask {
            evidence: contents.evidence,
            path,
            bytes,
            kept_at: SystemTime::now(),
        });
        while self.tasks.len() > MAX_TASKS
            || self.iter().map(|it| it.bytes).sum::<u64>() > MAX_BYTES
        {
            remove(&self.tasks.remove(0).path);
        }
        Ok(())
    }

    /// Says whether there were any.
    pub fn remove(&mut self, mut is_unwanted: impl FnMut(&KeptTask) -> bool) -> bool {
        self.tasks.extract_if(.., |task| is_unwanted(task)).inspect(|it| remove(&it.path)).count()
            > 0
    }

    pub fn expire(&mut self, now: SystemTime) -> bool {
        self.remove(|task| now.duration_since(task.kept_at).is_ok_and(|age| age > MAX_AGE))
    }
}

fn read(path: &Path) -> Option<Contents> {
    let contents: Contents = serde_json::from_str(&text_file::read(path, MAX_BYTES).ok()?).ok()?;
    (contents.version == VERSION).then_some(contents)
}

fn remove(path: &Path) {
    if let Some(error) =
        fs::remove_file(path).err().filter(|it| it.kind() != io::ErrorKind::NotFound)
    {
        tracing::warn!("cannot delete the kept task {}: {error}", path.display());
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn add(kept: &mut KeptTasks, frame: &str) {
        let evidence = Evidence {
            conditions: Conditions::default(),
            agreement: Agreement::new("a".into(), Default::default()),
            score: Score::of_text(b""),
            stock_time: Duration::ZERO,
            was_loaded: true,
        };
        kept.add(evidence, frame).unwrap();
    }

    #[test]
    fn tasks_are_private_and_outlive_the_process_but_not_a_day() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("replays");
        add(&mut KeptTasks::open(folder.clone()), "a prompt");
        fs::write(folder.join("kept-task-torn.json"), "{\"version\": 1, \"fra").unwrap();
        fs::write(folder.join("notes.json"), "not ours").unwrap();

        let mut kept = KeptTasks::open(folder.clone());
        let [task] = &kept.tasks[..] else { panic!("expected one task") };
        assert_eq!(task.frame().unwrap(), "a prompt");
        let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!([mode(&folder), mode(&task.path)], [0o700, 0o600]);

        assert!(!kept.expire(SystemTime::now() + MAX_AGE - Duration::from_secs(60)));
        assert!(kept.expire(SystemTime::now() + MAX_AGE + Duration::from_secs(60)));
        let left: Vec<_> =
            fs::read_dir(&folder).unwrap().map(|it| it.unwrap().file_name()).collect();
        assert_eq!(left, ["notes.json"]);
    }

    #[test]
    fn the_oldest_tasks_make_room() {
        let folder = tempfile::tempdir().unwrap();
        let mut kept = KeptTasks::open(folder.path().into());
        (0..=MAX_TASKS).for_each(|number| add(&mut kept, &number.to_string()));
        assert_eq!(kept.tasks[0].frame().unwrap(), "1");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), MAX_TASKS);

        kept.tasks[9].bytes = MAX_BYTES;
        add(&mut kept, "last");
        assert_eq!(kept.tasks[0].frame().unwrap(), "11");
    }
}
