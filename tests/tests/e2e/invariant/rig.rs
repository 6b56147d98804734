use std::fs;

use crynux_tests::Launch;
use serde_json::Value;
use tempfile::NamedTempFile;

pub fn invariant(ranks: usize, threads: usize) -> Launch {
    let launch = Launch::new("run").args(["--device", "cpu", "--numerics", "invariant"]);
    launch.option("--ranks", ranks.to_string()).option("--threads", threads.to_string())
}

pub fn json_file(value: &Value) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, value.to_string()).unwrap();
    file
}
