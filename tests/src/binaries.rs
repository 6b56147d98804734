//! Finds the binaries under test, and builds them first.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crynux_launch::ranks::install::Build;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is inside the workspace")
}

/// Such as `target/debug`, which holds the running program, or the running test in its `deps`.
pub fn profile_dir() -> PathBuf {
    let program = env::current_exe().expect("the program's own path");
    let profile = program.ancestors().skip(1).find(|folder| !folder.ends_with("deps"));
    profile.expect("the program is inside a target folder").to_owned()
}

/// A test run builds no other package's binaries, so this does, unless `CRYNUX_TESTS_PREBUILT`
/// says that they are up to date.
pub fn launcher() -> PathBuf {
    static READY: OnceLock<bool> = OnceLock::new();
    let ready = READY.get_or_init(|| env::var_os("CRYNUX_TESTS_PREBUILT").is_some() || build());
    assert!(ready, "cargo could not build the binaries");
    profile_dir().join("crynux-launch")
}

fn build() -> bool {
    let folder = profile_dir();
    let name = folder.file_name().expect("a profile's folder has a name");
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace()).args(["build", "--workspace", "--bins", "--target-dir"]);
    cargo.arg(folder.parent().expect("a profile is inside a target folder"));
    if name != "debug" {
        cargo.arg("--profile").arg(name);
    }
    // Build scripts watch some of the variables that cargo gives a test, and would run again.
    for (variable, _) in env::vars_os() {
        let text = variable.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(variable);
        }
    }
    cargo.status().is_ok_and(|status| status.success())
}

/// Of the binaries under test.
pub fn build_id() -> &'static str {
    static ID: OnceLock<String> = OnceLock::new();
    ID.get_or_init(|| {
        let version = Command::new(launcher()).arg("--version").output().unwrap().stdout;
        let version = String::from_utf8(version).unwrap();
        let (_, id) = version.split_once("(build ").expect("a version names its build");
        id.trim_end().trim_end_matches(')').into()
    })
}

/// The rank under test. This process takes its build id, so that an engine here can start it.
pub fn rank_program() -> PathBuf {
    Build { id: build_id(), rank_sources: &[] }.register();
    launcher().with_file_name("crynux-rank")
}

/// Compiles a C file of `tests/fixtures` into a shared library.
pub fn build_library(source: &str, library: &Path) {
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-pthread"]).arg(workspace().join("tests/fixtures").join(source));
    assert!(cc.arg("-o").arg(library).status().unwrap().success());
}
