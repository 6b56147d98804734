//! The first frame in each direction.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{MalformedFrame, parse};

/// A worker's role, and the name of the tasks that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Inference,
    Download,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Inference => "inference",
            Self::Download => "download",
        })
    }
}

/// The worker's first frame.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Hello {
    pub version: String,
    #[serde(skip)]
    pub frame: String,
}

impl Hello {
    pub fn new(version: &str, role: Role) -> Self {
        let frame = json!({"version": version, "role": role}).to_string();
        Self { version: version.into(), frame }
    }

    pub fn parse(frame: String) -> Result<Self, MalformedFrame> {
        parse("greeting", &frame).map(|hello| Self { frame, ..hello })
    }
}

/// The node's first frame.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Welcome {
    #[serde(default)]
    pub worker_id: Value,
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

impl Welcome {
    pub fn parse(frame: &str) -> Result<Self, MalformedFrame> {
        parse("welcome", frame)
    }
}
