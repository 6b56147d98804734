//! Tiny random models and what transformers makes of them, from `scripts/reference`.

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use serde_json::Value;
use tempfile::TempDir;

use crate::binaries::{profile_dir, workspace};
use crate::{Mode, Outcome, python};

/// Names a folder in which several checkouts keep their fixtures, in place of `target`.
const SHARED_ROOT: &str = "CRYNUX_TESTS_FIXTURES";

pub struct Tiny {
    folder: PathBuf,
    expected: Value,
}

impl Tiny {
    /// The plain decoders.
    pub fn get() -> &'static Self {
        Self::made_by("fixtures")
    }

    /// Experts, linear attention, Gemma and Phi.
    pub fn modern() -> &'static Self {
        Self::made_by("modern")
    }

    /// gpt-oss, Gemma 4, Qwen3-Next, Qwen3-VL-MoE, GLM-4.5 and Mistral 3, under transformers 5.19.
    pub fn recent() -> &'static Self {
        Self::made_by("recent")
    }

    /// Python's `reference.<maker>` makes them once, and they stay until their sources change.
    pub fn made_by(maker: &'static str) -> &'static Self {
        type Slot = OnceLock<Result<Tiny, String>>;
        static MADE: Mutex<BTreeMap<&str, &Slot>> = Mutex::new(BTreeMap::new());
        let slot = *MADE.lock().unwrap().entry(maker).or_insert_with(|| Box::leak(Box::default()));
        slot.get_or_init(|| Self::load(maker)).as_ref().unwrap_or_else(|error| panic!("{error}"))
    }

    /// All that the maker recorded.
    pub fn expected(&self) -> &Value {
        &self.expected
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.expected[Mode::DeviceMap.key()].as_object().unwrap().keys().map(String::as_str)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn model(&self, name: &str) -> PathBuf {
        self.folder.join("models").join(name)
    }

    /// A copy that a test may damage.
    pub fn copy_of(&self, name: &str) -> TempDir {
        let copy = tempfile::tempdir().unwrap();
        for entry in fs::read_dir(self.model(name)).unwrap() {
            let entry = entry.unwrap();
            fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
        }
        copy
    }

    /// The cases of every model that has any.
    pub fn all_cases(&self, mode: Mode) -> (Vec<PathBuf>, Vec<Outcome>) {
        let has_none = |name: &&str| self.expected[mode.key()][name].get(0).is_none();
        self.cases_without(&Vec::from_iter(self.names().filter(has_none)), mode)
    }

    /// The cases of all other models, each of which must have some.
    pub fn cases_without(&self, models: &[&str], mode: Mode) -> (Vec<PathBuf>, Vec<Outcome>) {
        let names = self.names().filter(|name| !models.contains(name));
        let cases = names.map(|name| self.cases(name, mode));
        cases.flat_map(|(tasks, outcomes)| tasks.into_iter().zip(outcomes)).unzip()
    }

    /// Task files and their outcomes: on one device for a device map, else on two ranks.
    pub fn cases(&self, model: &str, mode: Mode) -> (Vec<PathBuf>, Vec<Outcome>) {
        let cases = self.expected[mode.key()][model].as_array().filter(|cases| !cases.is_empty());
        let cases = cases.unwrap_or_else(|| panic!("{model} has no tasks for {mode:?}"));
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        cases
            .iter()
            .map(|case| (text(&case["task"]).into(), Outcome::new(text(&case["result"]), case)))
            .unzip()
    }

    fn load(maker: &str) -> Result<Self, String> {
        let scripts = workspace().join("scripts");
        let (root, is_shared) = (fixtures_root().join(maker), env::var_os(SHARED_ROOT).is_some());
        let folder = root.join(format!("{:016x}", fingerprint(&scripts, maker, &root)));
        let expected = folder.join("expected.json");

        fs::create_dir_all(&root).unwrap();
        let lock = File::create(root.with_extension("lock")).unwrap();
        lock.lock().unwrap();
        if !expected.exists() {
            let _ = fs::remove_dir_all(if is_shared { &folder } else { &root });
            let mut python = python::command(&format!("reference.{maker}"));
            python.arg(&folder);
            let output = python.output().map_err(|error| format!("{python:?}: {error}"))?;
            if !output.status.success() {
                return Err(format!("{python:?}:\n{}", String::from_utf8_lossy(&output.stderr)));
            }
        }
        Ok(Self { folder, expected: serde_json::from_slice(&fs::read(expected).unwrap()).unwrap() })
    }
}

pub(crate) fn fixtures_root() -> PathBuf {
    let own = || profile_dir().with_file_name("tiny-models");
    env::var_os(SHARED_ROOT).map_or_else(own, PathBuf::from)
}

pub(crate) fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// Covers the sources, the place (tasks name models by path), the libtorch and the processor
/// (which picks kernels, and so bits).
fn fingerprint(scripts: &Path, maker: &str, root: &Path) -> u64 {
    let sources = python::sources(scripts, &format!("reference.{maker}"));
    let pins = ["tools.txt", "transformers-5.19.0.txt", "bitsandbytes.txt"]
        .map(|list| fs::read(scripts.join("requirements").join(list)).unwrap());
    let libtorch = fs::read(workspace().join(".libtorch/version.py")).ok();
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap();
    let processor = processors.lines().find(|line| line.starts_with("flags"));
    hash((sources, pins, root, libtorch, processor))
}
