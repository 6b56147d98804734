//! Packs the rank's sources and the set-up scripts into the launcher, so that `setup` needs no
//! checkout and cannot build another revision.

#[path = "../protocol/sources.rs"]
mod sources;

use std::path::PathBuf;

/// Cargo reads the manifest of every member, even to build one.
const TO_BUILD_IT: [&str; 6] = [
    ".cargo/config.toml",
    "launcher/Cargo.toml",
    "tests/Cargo.toml",
    "scripts/install-rank",
    "scripts/requirements",
    "scripts/setup",
];

fn main() {
    let files = sources::list(&[&sources::OF_A_RANK[..], &TO_BUILD_IT].concat());
    let entry = |file: &String| {
        let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/../", {file:?})"#);
        format!("({file:?}, include_bytes!({path})),\n")
    };
    let table = format!("&[{}]", files.iter().map(entry).collect::<String>());
    let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    std::fs::write(folder.join("sources.rs"), table).expect("OUT_DIR can be written");
}
