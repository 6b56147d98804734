//! Where results and the report go. It is all checked before the work, and not after it.

use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::args::Args;
use crate::crynux::image_task::MAX_IMAGES;
use crate::painter::Pictures;

const RESULT: &str = "0.json";

/// The file for a task's result. `None` is stdout.
pub fn result_path(args: &Args, index: usize) -> Option<PathBuf> {
    args.output_dir.as_ref().map(|root| task_folder(args, root, index).join(RESULT))
}

fn task_folder(args: &Args, root: &Path, index: usize) -> PathBuf {
    if args.task.len() == 1 { root.into() } else { root.join(index.to_string()) }
}

/// The folder for a task that has turned out to make `images`. From one that was named, the files
/// that it will replace are removed, since after a failure they would pass for its own.
pub fn prepare_for_images(args: &Args, index: usize, images: usize) -> Result<PathBuf> {
    let folder = task_folder(args, args.output_dir.as_deref().unwrap_or(Path::new(".")), index);
    fs::create_dir_all(&folder)
        .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    let paths = |numbers: Range<usize>| numbers.map(|image| Pictures::numbered(&folder, image));
    for path in paths(0..images) {
        check(&path, "an image")?;
        if args.output_dir.is_some() && is_plain_file(&path) {
            fs::remove_file(&path).with_context(|| format!("cannot replace {}", path.display()))?;
        }
    }
    for path in paths(images..MAX_IMAGES).filter(|path| path.exists()) {
        tracing::warn!("{} is not this task's, and is left as it is", path.display());
    }
    Ok(folder)
}

/// Whether `what` could be written to `path`.
pub fn check(path: &Path, what: &str) -> Result<()> {
    ensure!(!path.is_dir(), "cannot write {what} to {}: it is a folder", path.display());
    if !path.exists() || is_plain_file(path) {
        check_writable(folder_of(path))?;
    }
    Ok(())
}

/// Makes the folders, and removes what an earlier run wrote: after a failure it would pass for
/// this run's result.
pub fn prepare(args: &Args) -> Result<()> {
    let results: Vec<_> =
        (0..args.task.len()).filter_map(|index| result_path(args, index)).collect();
    for folder in results.iter().map(|path| folder_of(path)) {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    }

    let tasks = args.task.iter().filter(|task| *task != Path::new("-"));
    let mut taken: Vec<_> = tasks.map(|task| (resolve(task), "a task")).collect();
    let outputs = || {
        let results = results.iter().map(|path| (path, "a result"));
        let report = args.report.iter().map(|path| (path, "the report"));
        let logits = args.logits.iter().map(|path| (path, "the logits"));
        let latents = args.latents.iter().map(|path| (path, "the latents"));
        let trace = args.trace.trace.iter().map(|path| (path, "the trace"));
        results.chain(report).chain(logits).chain(latents).chain(trace)
    };
    for (path, what) in outputs() {
        let file = resolve(path);
        if let Some((_, other)) = taken.iter().find(|(known, _)| *known == file) {
            bail!("{} would be both {other} and {what}; give them different paths", path.display());
        }
        taken.push((file, what));
        check(path, what)?;
    }
    for (path, _) in outputs().filter(|(path, _)| is_plain_file(path)) {
        fs::remove_file(path).with_context(|| format!("cannot replace {}", path.display()))?;
    }
    results.iter().for_each(|path| warn_of_strays(folder_of(path)));
    Ok(())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Links, pipes and devices are written through, and never removed.
fn is_plain_file(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_file())
}

/// One spelling for a file, which need not exist yet.
fn resolve(path: &Path) -> PathBuf {
    let in_folder = |_| -> io::Result<_> {
        Ok(folder_of(path).canonicalize()?.join(path.file_name().unwrap_or_default()))
    };
    path.canonicalize().or_else(in_folder).unwrap_or_else(|_| path.into())
}

fn check_writable(folder: &Path) -> Result<()> {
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
fn warn_of_strays(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let rest = name.trim_start_matches(|c: char| c.is_ascii_digit());
        if name != RESULT && rest != name && rest.starts_with(".json") {
            let path = entry.path();
            tracing::warn!("a Crynux node would hash {} with the result", path.display());
        }
    }
}
