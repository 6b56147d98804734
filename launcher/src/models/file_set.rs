//! Detects changes to a model's files after it was opened.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crynux_protocol::weights::{StampedFile, Weights};

use crate::util::digests::{self, UnreadableFile};

/// The stamps of an open model's files. Once one changes, the model must be opened again.
#[derive(Clone)]
pub struct FileSet {
    list_settings: Arc<dyn Fn() -> Vec<PathBuf> + Send + Sync>,
    settings: Vec<StampedFile>,
    weights: Vec<StampedFile>,
    /// A drafter's files change no result, and so are no part of the digest.
    drafter: Option<Box<FileSet>>,
}

impl FileSet {
    /// Call this before any of the files is read. `list_settings` lists all files but the weights.
    pub fn of_settings(list_settings: impl Fn() -> Vec<PathBuf> + Send + Sync + 'static) -> Self {
        let settings = list_settings().into_iter().flat_map(StampedFile::now).collect();
        Self {
            list_settings: Arc::new(list_settings),
            settings,
            weights: Vec::new(),
            drafter: None,
        }
    }

    pub fn with_weights(self, weights: &Weights) -> Self {
        Self { weights: weights.files().into(), ..self }
    }

    pub fn with_drafter(self, drafter: Self) -> Self {
        Self { drafter: Some(drafter.into()), ..self }
    }

    /// Fails if a file has been changed, removed or added.
    pub fn check(&self) -> Result<(), UnreadableFile> {
        self.check_settings()?;
        self.weights.iter().try_for_each(check)?;
        self.drafter.iter().try_for_each(|drafter| drafter.check())
    }

    /// Like [`Self::check`], but skips the weights, which ranks check as they read them.
    pub fn check_settings(&self) -> Result<(), UnreadableFile> {
        self.settings.iter().try_for_each(check)?;
        let is_new = |path: &PathBuf| !self.settings.iter().any(|known| known.path == *path);
        match (self.list_settings)().into_iter().find(is_new) {
            Some(path) => {
                let cause = io::Error::other("it has been added since the model was opened");
                Err(UnreadableFile::at(&path)(cause))
            }
            None => Ok(()),
        }
    }

    /// A digest that identifies these files. It fails if they have changed since they were opened.
    pub fn digest(&self) -> Result<String, UnreadableFile> {
        let paths = |files: &[StampedFile]| Vec::from_iter(files.iter().map(|it| it.path.clone()));
        let weights = digests::of_all(&paths(&self.weights), digests::of_weights)?;
        let settings = digests::of_all(&paths(&self.settings), digests::of_contents)?;
        self.check().map(|()| format!("(weights {weights}, others {settings})"))
    }
}

fn check(file: &StampedFile) -> Result<(), UnreadableFile> {
    file.check().map_err(UnreadableFile::at(&file.path))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::path::Path;

    use crynux_protocol::weights::Checkpoint;

    use super::*;
    use crate::models::hub;

    fn open(folder: &Path) -> FileSet {
        let files = vec![StampedFile::now(folder.join("weights")).unwrap()];
        let folder = folder.to_owned();
        FileSet::of_settings(move || hub::settings_files(&folder))
            .with_weights(&Weights::Checkpoint(Checkpoint { files, ..Checkpoint::default() }))
    }

    /// Changes a byte far past the part that is hashed, and keeps the size and the modification
    /// time.
    fn overwrite(path: &Path) {
        let (mut bytes, before) = (fs::read(path).unwrap(), fs::metadata(path).unwrap());
        *bytes.last_mut().unwrap() ^= 1;
        // A file's clock moves only every few milliseconds.
        std::thread::sleep(std::time::Duration::from_millis(20));
        fs::write(path, bytes).unwrap();
        File::open(path).unwrap().set_modified(before.modified().unwrap()).unwrap();
    }

    #[test]
    fn any_change_is_named_and_gives_another_digest() {
        for (name, change) in [
            ("weights", overwrite as fn(&Path)),
            ("config.json", overwrite),
            ("tokenizer.json", |path| fs::remove_file(path).unwrap()),
            ("generation_config.json", |path| fs::write(path, "{}").unwrap()),
        ] {
            let folder = tempfile::tempdir().unwrap();
            for name in ["weights", "config.json", "tokenizer.json"] {
                fs::write(folder.path().join(name), vec![0; 1 << 17]).unwrap();
            }
            let files = open(folder.path());
            let before = files.digest().unwrap();
            assert_eq!(open(folder.path()).digest().unwrap(), before);

            change(&folder.path().join(name));
            assert!(files.digest().unwrap_err().to_string().contains(name), "{name}");
            assert_ne!(open(folder.path()).digest().unwrap(), before, "{name}");
        }
    }
}
