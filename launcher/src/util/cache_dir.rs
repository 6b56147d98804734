//! Where the launcher keeps libtorch, its ranks and its checksums.

use std::env;
use std::path::{self, PathBuf};

/// `scripts/setup` finds the folder by the same rule.
pub fn cache_dir() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache =
        || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let chosen = variable("CRYNUX_LAUNCH_HOME");
    path::absolute(chosen.or_else(|| Some(user_cache()?.join("crynux-launch")))?).ok()
}
