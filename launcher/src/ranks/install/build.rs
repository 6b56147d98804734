//! Which build this is. `main` registers it, so that an edit to the worker leaves this library as it is.

use std::sync::{LazyLock, OnceLock};

pub struct Build {
    /// A hash of the protocol, the worker and the locked dependencies: 16 hex digits, which are the
    /// same for one revision however it was installed. A rank of another build refuses to start.
    pub id: &'static str,
    /// The path and contents of each file that `setup` builds a rank from.
    pub rank_sources: &'static [(&'static str, &'static [u8])],
}

static BUILD: OnceLock<Build> = OnceLock::new();

impl Build {
    /// A program calls this before it starts a rank. Only the first call counts.
    pub fn register(self) {
        BUILD.get_or_init(|| self);
    }

    pub fn current() -> &'static Self {
        BUILD.get().unwrap_or(&Self { id: "unknown", rank_sources: &[] })
    }
}

/// As `--version` gives it, in both programs.
pub fn version() -> &'static str {
    static VERSION: LazyLock<String> =
        LazyLock::new(|| format!("{} (build {})", env!("CARGO_PKG_VERSION"), Build::current().id));
    &VERSION
}
