//! Where results and the report go. Every path is checked before the work starts.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::args::Args;
use super::stale_outputs::is_our_image;
use crate::cli::stdin::is_stdin;
use crate::crynux::task::image_task::{MAX_IMAGES, image_path};

pub const RESULT: &str = "0.json";

/// The file for a task's result. `None` is stdout.
pub fn result_path(args: &Args, index: usize) -> Option<PathBuf> {
    args.output_dir.as_ref().map(|_| task_folder(args, index).join(RESULT))
}

pub fn task_folder(args: &Args, index: usize) -> PathBuf {
    let root = args.output_dir.as_deref().unwrap_or(Path::new("."));
    if args.task.len() == 1 { root.into() } else { root.join(index.to_string()) }
}

/// Makes and checks the folder of a task that generates this many images.
pub fn prepare_for_images(args: &Args, index: usize, images: usize) -> Result<PathBuf> {
    let folder = task_folder(args, index);
    fs::create_dir_all(&folder)
        .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    for path in (0..images).map(|image| image_path(&folder, image)) {
        check(&path, "an image")?;
        ensure!(
            args.output_dir.is_some() || !path.exists() || is_our_image(&path),
            "{} is not an earlier task's image, and would be replaced; give --output-dir",
            path.display()
        );
    }
    Ok(folder)
}

pub fn warn_of_other_images(folder: &Path, images: usize) {
    let paths = (images..MAX_IMAGES).map(|image| image_path(folder, image));
    for path in paths.filter(|path| path.exists()) {
        tracing::warn!("{} is not this task's, and is left as it is", path.display());
    }
}

/// Checks that `what` could be written to `path`.
pub fn check(path: &Path, what: &str) -> Result<()> {
    ensure!(!path.is_dir(), "cannot write {what} to {}: it is a folder", path.display());
    if !path.exists() || is_plain_file(path) {
        check_writable(folder_of(path))?;
    }
    Ok(())
}

/// Makes the folders, and checks that each file could be written.
pub fn prepare(args: &Args) -> Result<()> {
    let results: Vec<_> =
        (0..args.task.len()).filter_map(|index| result_path(args, index)).collect();
    for folder in results.iter().map(|path| folder_of(path)) {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    }

    let tasks = args.task.iter().map(|path| (path, "a task"));
    let inputs = tasks.chain(args.image.iter().map(|path| (path, "an image to show")));
    let inputs = inputs.filter(|(path, _)| !is_stdin(path));
    let mut taken: Vec<_> = inputs.map(|(path, what)| (resolve(path), what)).collect();
    let outputs = (results.iter().map(|path| (path, "a result")))
        .chain(args.report.iter().map(|path| (path, "the report")))
        .chain(args.logits.iter().map(|path| (path, "the logits")))
        .chain(args.draft_logits.iter().map(|path| (path, "the drafts' logits")))
        .chain(args.latents.iter().map(|path| (path, "the latents")))
        .chain(args.trace.trace.iter().map(|path| (path, "the trace")));
    for (path, what) in outputs {
        let file = resolve(path);
        if let Some((_, other)) = taken.iter().find(|(known, _)| *known == file) {
            bail!("{} would be both {other} and {what}; give them different paths", path.display());
        }
        taken.push((file, what));
        check(path, what)?;
    }
    results.iter().for_each(|path| warn_of_stray_results(folder_of(path)));
    Ok(())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Links, pipes and devices are written through, and never removed.
pub fn is_plain_file(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_file())
}

/// The canonical path of a file, which need not exist yet.
fn resolve(path: &Path) -> PathBuf {
    let in_folder = |_| -> io::Result<_> {
        Ok(folder_of(path).canonicalize()?.join(path.file_name().unwrap_or_default()))
    };
    path.canonicalize().or_else(in_folder).unwrap_or_else(|_| path.into())
}

pub fn check_writable(folder: &Path) -> Result<()> {
    // The error's own text would name the probe's file.
    let cause = match tempfile::tempfile_in(folder).map_err(|error| error.kind()) {
        Ok(_) => return Ok(()),
        Err(ErrorKind::NotFound) if !folder.exists() => "there is no such folder".into(),
        Err(ErrorKind::NotFound) => "it takes no new files".into(),
        Err(kind) => kind.to_string(),
    };
    bail!("cannot write in {}: {cause}", folder.display())
}

/// A node hashes every file whose name begins with digits and `.json`.
fn warn_of_stray_results(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let rest = name.trim_start_matches(|c: char| c.is_ascii_digit());
        if name != RESULT && rest != name && rest.starts_with(".json") {
            let path = entry.path();
            tracing::warn!("a Crynux node would hash {} with the result", path.display());
        }
    }
}
