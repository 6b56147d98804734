//! The files that make a rank, for this crate's build script and the launcher's.

use std::fs;
use std::path::Path;

/// They decide what a rank computes, and how it speaks to the launcher.
pub const OF_A_RANK: [&str; 4] = ["Cargo.lock", "Cargo.toml", "protocol", "worker"];

/// Every file at or under these paths of the workspace, in order. Cargo is told to watch them.
pub fn list(paths: &[&str]) -> Vec<String> {
    let mut files = Vec::new();
    for path in paths {
        println!("cargo::rerun-if-changed=../{path}");
        collect(path, &mut files);
    }
    files.sort();
    files
}

fn collect(path: &str, files: &mut Vec<String>) {
    let place = Path::new("..").join(path);
    if !place.is_dir() {
        return files.push(path.into());
    }
    for entry in fs::read_dir(place).expect("a source folder can be read") {
        let name = entry.expect("a source folder can be read").file_name();
        if let Some(name) = name.to_str().filter(|name| !is_litter(name)) {
            collect(&format!("{path}/{name}"), files);
        }
    }
}

/// What editors, patches and tests leave in a checkout.
fn is_litter(name: &str) -> bool {
    name.starts_with(['.', '#'])
        || ["~", ".orig", ".rej", "proptest-regressions"].iter().any(|end| name.ends_with(end))
}
