//! Where the rank may be.

use std::env;
use std::path::{Path, PathBuf};

use super::Build;
use crate::util::cache_dir;

const RANK: &str = "crynux-rank";

/// It may not exist yet.
pub fn find_rank_program() -> PathBuf {
    let installed = || Some(rank_folder(&cache_dir()?).join(RANK));
    rank_beside_launcher().or_else(installed).unwrap_or_else(|| launcher().with_file_name(RANK))
}

pub fn rank_beside_launcher() -> Option<PathBuf> {
    Some(launcher().with_file_name(RANK)).filter(|rank| rank.is_file())
}

/// The folder in which the release archive brings a rank.
pub(super) fn packaged() -> Option<PathBuf> {
    let folder = launcher().parent()?.parent()?.join("libexec/crynux-launch");
    folder.join(RANK).is_file().then_some(folder)
}

/// One for each build, so that an upgrade leaves a running launcher its rank.
pub(super) fn rank_folder(cache: &Path) -> PathBuf {
    cache.join(format!("rank-{}", Build::current().id))
}

fn launcher() -> PathBuf {
    env::current_exe().unwrap_or_default()
}
