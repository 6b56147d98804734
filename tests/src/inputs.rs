//! What tests feed the launcher: real models, recorded cases and task files.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use serde_json::{Map, Value, json};
use tempfile::NamedTempFile;

use crate::Launch;
use crate::binaries::workspace;
use crate::tiny::{fixtures_root, hash};

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const DISTILGPT2: &str = "distilbert/distilgpt2";
/// Enough for a device map of eight stages.
pub const SHALLOW_LAYERS: usize = 8;

/// Has the launcher bring a hub model into the cache, and returns its folder. It asks only once,
/// since `download` hashes the weights.
pub fn fetch(model: &str) -> PathBuf {
    static FOLDERS: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut folders = FOLDERS.lock().unwrap_or_else(PoisonError::into_inner);
    let folder = folders.entry(model.into()).or_insert_with(|| {
        let download = || Launch::new("download").arg(model);
        let cached = download().arg("--offline").finish();
        let folder = if cached.status.success() { cached.stdout } else { download().succeeds() };
        folder.trim_end().into()
    });
    folder.clone()
}

/// SmolLM2 cut off after its first layers: real widths, weights and tokenizer at a fraction of the
/// work. Its answers make no sense.
pub fn shallow_smollm2() -> &'static str {
    static FOLDER: OnceLock<String> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let real = fetch(SMOLLM2);
        let name = format!("smollm2-{SHALLOW_LAYERS}-{:016x}", hash(&real));
        let folder = fixtures_root().join(name);
        fs::create_dir_all(fixtures_root()).unwrap();
        let draft = tempfile::tempdir_in(fixtures_root()).unwrap();
        for file in fs::read_dir(&real).unwrap().map(|entry| entry.unwrap().file_name()) {
            if file != "config.json" {
                symlink(real.join(&file), draft.path().join(file)).unwrap();
            }
        }
        let config = fs::read(real.join("config.json")).unwrap();
        let mut config: Value = serde_json::from_slice(&config).unwrap();
        config["num_hidden_layers"] = SHALLOW_LAYERS.into();
        fs::write(draft.path().join("config.json"), config.to_string()).unwrap();
        // It fails if another test has made the folder first.
        assert!(fs::rename(&draft, &folder).is_ok() || folder.is_dir());
        folder.to_str().unwrap().to_owned()
    })
}

/// A folder of recorded data beside the checkout, for a test that is marked as needing it.
pub fn shared(name: &str) -> PathBuf {
    let folder = workspace().join("../shared").join(name);
    assert!(folder.is_dir(), "{} is missing", folder.display());
    folder
}

/// A float32 task of one user message.
pub fn chat_task(model: &str, prompt: &str, generation_config: Value) -> Value {
    json!({
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "generation_config": generation_config,
        "dtype": "float32",
    })
}

/// The text as Notepad saves it: with a byte order mark and CRLF.
pub fn windows_text(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

pub fn json_file(value: &Value) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, value.to_string()).unwrap();
    file
}

/// The bytes of a checkpoint. `value` gives each element in turn, from its tensor's name and shape.
pub fn f32_safetensors(
    tensors: impl IntoIterator<Item = (String, Vec<usize>)>,
    mut value: impl FnMut(&str, &[usize]) -> f32,
) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, shape) in tensors {
        let start = data.len();
        for _ in 0..shape.iter().product() {
            data.extend(value(&name, &shape).to_le_bytes());
        }
        let offsets = [start, data.len()];
        header.insert(name, json!({"dtype": "F32", "shape": shape, "data_offsets": offsets}));
    }
    let header = serde_json::to_vec(&header).unwrap();
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

pub fn write_program(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let _ = fs::remove_file(path);
    fs::write(path, text).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}
