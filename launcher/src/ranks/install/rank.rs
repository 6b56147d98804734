//! Runs `scripts/install-rank`, which shares its code for libtorch with a checkout's scripts.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};

use super::{Build, paths, sources};
use crate::util::cache_dir;
use crate::util::process::Child;

/// Installs libtorch and this build's rank in the cache, unless `is_done` says that they are there.
pub fn install_rank(torch: Option<&str>, is_done: impl Fn() -> bool) -> Result<()> {
    if is_done() {
        return Ok(());
    }
    let cache = cache_dir().context("this user has no home; set CRYNUX_LAUNCH_HOME")?;
    let unwritable =
        || format!("cannot write to {}; set CRYNUX_LAUNCH_HOME to another folder", cache.display());
    let _lock = lock_cache(&cache).with_context(unwritable)?;
    if is_done() {
        return Ok(());
    }
    let folder = paths::rank_folder(&cache);
    let work = folder.with_extension("partial");
    sources::unpack(&work).with_context(unwritable)?;

    let mut script = Command::new("bash");
    script
        .arg(work.join("scripts/install-rank"))
        .arg(folder)
        .arg(Build::current().id)
        .args(paths::packaged());
    script.args(torch.map(|torch| format!("--torch={torch}")));
    script.env("CRYNUX_LAUNCH_HOME", &cache).env_remove("CRYNUX_LAUNCH_LIBTORCH");
    run(script)?;
    fs::remove_dir_all(&work).with_context(|| format!("cannot remove {}", work.display()))
}

/// The lock lasts as long as the file is open.
fn lock_cache(cache: &Path) -> io::Result<File> {
    fs::create_dir_all(cache)?;
    let lock = File::create(cache.join("rank.lock"))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            tracing::info!("waiting for another set-up in {}", cache.display());
            lock.lock()?;
        }
        taken => taken?,
    }
    Ok(lock)
}

/// As a [`Child`], so that a signal ends pip and cargo too.
fn run(script: Command) -> Result<()> {
    let (exits, exited) = mpsc::channel();
    let on_line = |_, line: &[u8]| drop(io::stderr().write_all(line));
    Child::spawn(script, &[], on_line, move |exit| drop(exits.send(exit)))
        .context("cannot run bash, which set-up needs")?;
    let Some(exit) = exited.recv()? else {
        // A signal is ending the launcher, and an error would race it for the exit code.
        loop {
            std::thread::park();
        }
    };
    ensure!(exit.status.success(), "set-up {exit}, for the reason above");
    Ok(())
}
