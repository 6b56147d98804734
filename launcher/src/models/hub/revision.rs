//! Which version of a repository is meant: a commit, or a branch or tag that names one.

use std::fmt;
use std::str::FromStr;

use super::{HubError, validate};

/// The longest name that a file under `refs/` can have.
const MAX_REF_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Revision {
    Commit(String),
    /// A branch, a tag or a short commit. The cache records the commit that the hub gave for it.
    Ref(String),
}

impl Revision {
    pub fn main() -> Self {
        Self::Ref("main".into())
    }

    pub fn as_str(&self) -> &str {
        let (Self::Commit(text) | Self::Ref(text)) = self;
        text
    }

    /// One segment of a URL's path, even for a name with slashes.
    pub fn url_segment(&self) -> String {
        validate::url_path(self.as_str()).replace('/', "%2F")
    }

    /// The command that moves this branch of `model` to the hub's current commit.
    pub fn update_command(&self, model: &str) -> String {
        match *self == Self::main() {
            true => format!("crynux-launch download {model} --update"),
            false => format!("crynux-launch download {model} --revision {self} --update"),
        }
    }
}

impl FromStr for Revision {
    type Err = HubError;

    fn from_str(text: &str) -> Result<Self, HubError> {
        // Git forbids these in a name, and reads some of them as operators.
        let is_forbidden = |c: char| c.is_whitespace() || "~^:?*[".contains(c);
        let lower = text.to_ascii_lowercase();
        if validate::is_hash(&lower) {
            Ok(Self::Commit(lower))
        } else if text.len() <= MAX_REF_BYTES
            && validate::is_file_name(text)
            && !text.contains(is_forbidden)
            && !text.contains("..")
        {
            Ok(Self::Ref(text.into()))
        } else {
            Err(HubError::MalformedRevision(text.chars().take(300).collect()))
        }
    }
}

impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
