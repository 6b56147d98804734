//! Hashes a rank's sources into `BUILD`. Neither git nor the folder's place has a part in it.

mod sources;

use sha2::{Digest, Sha256};

fn main() {
    let mut hasher = Sha256::new();
    for file in sources::list(&sources::OF_A_RANK) {
        let contents = std::fs::read(format!("../{file}"))
            .unwrap_or_else(|error| panic!("cannot read {file}: {error}"));
        hasher.update(format!("{file} {}\n", contents.len()));
        hasher.update(contents);
    }
    println!("cargo::rustc-env=CRYNUX_BUILD={:.16x}", hasher.finalize());
}
