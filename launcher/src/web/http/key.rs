//! The API key, from an option, a variable or a file. No error quotes it.

use std::ffi::OsString;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use crate::util::secrets::KEY_VARIABLE;
use crate::util::text_file::{self, TextError};

/// Proxies commonly refuse a header of more than 8 KiB.
const MAX_KEY_CHARS: usize = 4096;
const FILE_LIMIT: u64 = 64 << 10;

#[derive(clap::Args, Clone)]
pub struct KeyOptions {
    /// Require "Authorization: Bearer KEY" or "x-api-key: KEY". The variable keeps it out of the process list
    // clap would quote a value that it refuses, so it checks nothing.
    #[arg(long, env = KEY_VARIABLE, value_name = "KEY", hide_env_values = true)]
    api_key: Option<OsString>,

    /// Read the API key from this file, in place of --api-key
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_API_KEY_FILE",
        value_name = "FILE",
        conflicts_with = "api_key"
    )]
    api_key_file: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("cannot read --api-key-file {}: {cause}", path.display())]
    File { path: PathBuf, cause: TextError },
    #[error("the key in {origin} {problem}")]
    Unusable { origin: String, problem: InvalidKey },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidKey {
    #[error("is empty; give --api-key one that `openssl rand -hex 32` makes")]
    Empty,
    #[error("has more than one line, which no HTTP header can carry")]
    Lines,
    #[error("cannot go in an HTTP header: its character {0} is not printable ASCII")]
    Character(usize),
    #[error("cannot go in an HTTP header: it has more than {MAX_KEY_CHARS} characters")]
    TooLong,
}

/// Only the key's hash is kept. How long two hashes take to compare tells nothing of the key.
#[derive(Clone)]
pub struct ApiKey([u8; 32]);

impl KeyOptions {
    pub fn read(&self) -> Result<Option<ApiKey>, KeyError> {
        self.read_with(ApiKey::parse)
    }

    /// The key itself, for a client to send.
    pub fn read_text(&self) -> Result<Option<String>, KeyError> {
        self.read_with(|text| ApiKey::parse(text).map(|_| text.trim().to_owned()))
    }

    fn read_with<T>(
        &self,
        parse: fn(&str) -> Result<T, InvalidKey>,
    ) -> Result<Option<T>, KeyError> {
        let (text, origin) = match (&self.api_key, &self.api_key_file) {
            (Some(key), _) => {
                (key.to_string_lossy().into_owned(), format!("--api-key or {KEY_VARIABLE}"))
            }
            (None, Some(path)) => {
                let text = text_file::read(path, FILE_LIMIT)
                    .map_err(|cause| KeyError::File { path: path.clone(), cause })?;
                (text, format!("--api-key-file {}", path.display()))
            }
            (None, None) => return Ok(None),
        };
        parse(&text).map(Some).map_err(|problem| KeyError::Unusable { origin, problem })
    }
}

impl ApiKey {
    /// A header's value has no white space at its ends, and a file often ends in a newline.
    pub fn parse(text: &str) -> Result<Self, InvalidKey> {
        let key = text.trim();
        match key.chars().position(|it| !(' '..='~').contains(&it)) {
            Some(_) if key.contains(['\n', '\r']) => Err(InvalidKey::Lines),
            Some(index) => Err(InvalidKey::Character(index + 1)),
            None if key.is_empty() => Err(InvalidKey::Empty),
            None if key.len() > MAX_KEY_CHARS => Err(InvalidKey::TooLong),
            None => Ok(Self(Sha256::digest(key).into())),
        }
    }

    pub fn matches(&self, given: &str) -> bool {
        <[u8; 32]>::from(Sha256::digest(given.trim())) == self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_what_a_header_can_carry() {
        assert!(ApiKey::parse(" \tmy key~\r\n\r\n").unwrap().matches("my key~"));
        assert!(ApiKey::parse(&"k".repeat(MAX_KEY_CHARS)).is_ok());
        for (text, problem) in [
            ("", InvalidKey::Empty),
            (" \u{a0}\r\n", InvalidKey::Empty),
            ("one\ntwo", InvalidKey::Lines),
            ("clé", InvalidKey::Character(3)),
            ("key\u{200b}", InvalidKey::Character(4)),
            ("k\0e\0y\0", InvalidKey::Character(2)),
            ("\x7f", InvalidKey::Character(1)),
            (&"k".repeat(MAX_KEY_CHARS + 1), InvalidKey::TooLong),
        ] {
            assert_eq!(ApiKey::parse(text).err(), Some(problem), "{text:?}");
        }
    }
}
