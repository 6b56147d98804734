//! GGUF models. The files come from llama.cpp's own tools, by way of `reference.gguf`.

mod commands;
mod converted;
mod fuzz;
mod prediction_head;
mod refusals;

use std::fs;
use std::path::PathBuf;

use crynux_tests::workspace;

const LLAMA: &str = "llama-llama3-rope-BF16.gguf";
const MIXTRAL: &str = "mixtral-Q4_K_S.gguf";
const PARTS: [&str; 3] = [
    "every-type-Q4_K_M-00001-of-00003.gguf",
    "every-type-Q4_K_M-00002-of-00003.gguf",
    "every-type-Q4_K_M-00003-of-00003.gguf",
];

fn fixtures() -> PathBuf {
    workspace().join("tests/fixtures/gguf")
}

/// A fixture's bytes, to be damaged.
#[derive(Clone)]
struct Edited(Vec<u8>);

impl Edited {
    fn of(name: &str) -> Self {
        Self(fs::read(fixtures().join(name)).unwrap())
    }

    /// The position after a key or a tensor's name.
    fn after(&self, name: &str) -> usize {
        let stored = [&(name.len() as u64).to_le_bytes(), name.as_bytes()].concat();
        let start = self.0.windows(stored.len()).position(|bytes| bytes == stored);
        start.unwrap_or_else(|| panic!("no {name}")) + stored.len()
    }

    fn write(mut self, position: usize, bytes: &[u8]) -> Self {
        self.0[position..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Overwrites what lies `skip` bytes after a name.
    fn set(self, name: &str, skip: usize, number: u32) -> Self {
        let position = self.after(name) + skip;
        self.write(position, &number.to_le_bytes())
    }

    fn with_value(self, key: &str, number: u32) -> Self {
        self.set(key, 4, number)
    }

    fn with_type(self, matrix: &str, ggml_type: u32) -> Self {
        self.set(matrix, 20, ggml_type)
    }

    /// Replaces the first such string with one of the same length.
    fn renamed(self, name: &str, new: &str) -> Self {
        assert_eq!(name.len(), new.len());
        let position = self.after(name) - name.len();
        self.write(position, new.as_bytes())
    }
}
