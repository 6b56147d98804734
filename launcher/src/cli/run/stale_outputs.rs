//! Files that earlier runs have left where this one writes. They stay until there is a new result.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use super::args::Args;
use super::outputs::{RESULT, is_plain_file, task_folder};
use crate::crynux::task::MAX_TASK_BYTES;
use crate::crynux::task::image_task::{MAX_IMAGES, image_path};
use crate::imagegen::{MAX_PIXELS, is_our_png};

pub struct StaleOutputs {
    /// The files that could be mistaken for this run's.
    files: Vec<PathBuf>,
    /// The folders of tasks that this run does not have.
    folders: Vec<PathBuf>,
}

impl StaleOutputs {
    /// `image_tasks` are indices. Results of another kind or layout are other runs' work.
    pub fn find(args: &Args, image_tasks: &[usize]) -> Self {
        let named = [&args.report, &args.logits, &args.latents].into_iter().flatten();
        let mut files: Vec<_> = named.filter(|path| is_plain_file(path)).cloned().collect();
        let Some(root) = &args.output_dir else {
            files.extend(image_tasks.iter().flat_map(|&it| our_images(&task_folder(args, it))));
            return Self { files, folders: Vec::new() };
        };
        let tasks = args.task.len();
        let is_surplus =
            |path: &PathBuf| tasks > 1 && path.symlink_metadata().is_ok_and(|it| it.is_dir());
        let later = (tasks..).map(|index| root.join(index.to_string()));
        let folders: Vec<_> = later.take_while(is_surplus).collect();
        for folder in (0..tasks).map(|index| task_folder(args, index)).chain(folders.clone()) {
            if image_tasks.len() < tasks {
                files.extend(Some(folder.join(RESULT)).filter(|path| is_our_result(path)));
            }
            if !image_tasks.is_empty() {
                files.extend(our_images(&folder));
            }
        }
        Self { files, folders }
    }

    pub fn first(&self) -> Option<&Path> {
        self.files.first().map(PathBuf::as_path)
    }

    /// Removes them all, except those that have just been `written` over.
    pub fn remove(&mut self, written: &[PathBuf]) -> Result<()> {
        for path in self.files.drain(..).filter(|it| !written.contains(it) && is_plain_file(it)) {
            fs::remove_file(&path)
                .with_context(|| format!("cannot remove the earlier {}", path.display()))?;
            if self.folders.iter().any(|folder| path.starts_with(folder)) {
                tracing::info!("removed {}, which an earlier, larger batch left", path.display());
            }
        }
        // A folder that holds anything else stays.
        self.folders.drain(..).for_each(|folder| drop(fs::remove_dir(folder)));
        Ok(())
    }
}

/// A task's images are numbered from 0, with no gap.
fn our_images(folder: &Path) -> Vec<PathBuf> {
    let paths = (0..MAX_IMAGES).map(|index| image_path(folder, index));
    paths.take_while(|path| path.exists()).filter(|path| is_our_image(path)).collect()
}

pub fn is_our_image(path: &Path) -> bool {
    read(path).is_some_and(|bytes| is_our_png(&bytes, MAX_PIXELS))
}

fn is_our_result(path: &Path) -> bool {
    let bytes = read(path).filter(|it| it.starts_with(br#"{"model": ""#) && it.ends_with(b"}}"));
    let result = bytes.and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
    let keys = result.as_ref().and_then(Value::as_object).map(|result| result.keys());
    keys.is_some_and(|keys| keys.eq(["model", "choices", "usage"]))
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let metadata = path.symlink_metadata().ok()?;
    (metadata.is_file() && metadata.len() <= MAX_TASK_BYTES).then(|| fs::read(path).ok())?
}
