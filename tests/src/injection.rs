//! The script of `stand-in-rank`, a rank without libtorch that misbehaves on command.
//!
//! The stand-in is started through a link, and keeps its files in the folder of that link.

use crynux_protocol::failure::{Failure, FailureKind};
use crynux_protocol::job::Token;
use serde::{Deserialize, Serialize};

/// A JSON list of injections. Those that apply at one moment are carried out in order.
pub const SCRIPT_FILE: &str = "injections.json";
/// Gets a line `SLOT EVENT` for each thing that a stand-in does.
pub const JOURNAL_FILE: &str = "journal";
/// The script of the stub NVML.
pub const CARDS_FILE: &str = "cards";
/// Stands for a variable, whose value is the transports of the latest join, as in `peer,host`.
pub const TRANSPORTS: &str = "TRANSPORTS";
/// The bytes a second that a stand-in claims for every transport.
pub const LINK_SPEED_VARIABLE: &str = "STAND_IN_LINK_SPEED";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Moment {
    /// Before it connects.
    Start,
    Open,
    Join,
    Load,
    /// Before a task's nth new token. The prefill gives token 0.
    Token(usize),
    Leave,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fault {
    Exit(i32),
    Raise(i32),
    /// Does nothing more, with its heart still beating.
    Stall,
    /// Enters a collective, and stays there until it is told to leave.
    Wait,
    Fail(Failure),
    /// Drops the command without a word.
    Skip,
    /// Samples another token than its peers.
    Disagree,
    /// Sends a frame that is no message.
    Garbage,
    /// Prints a line so many times on stderr.
    Print(String, usize),
    /// Claims to have opened this card.
    OpenCard(String),
    /// Rewrites what the stub NVML says.
    SetCards(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Injection {
    pub slot: usize,
    pub moment: Moment,
    pub fault: Fault,
    /// Only the first time, over all of the slot's processes.
    pub once: bool,
    /// Not if there are some, and all these variables have these values.
    pub unless: Vec<(String, String)>,
    /// Only for a task whose prompt holds this token.
    pub under: Option<Token>,
}

impl Fault {
    pub fn fail(kind: FailureKind, message: &str) -> Self {
        Self::Fail(kind.because(message))
    }
}

impl Injection {
    pub fn always(slot: usize, moment: Moment, fault: Fault) -> Self {
        Self { slot, moment, fault, once: false, unless: Vec::new(), under: None }
    }

    pub fn once(slot: usize, moment: Moment, fault: Fault) -> Self {
        Self { once: true, ..Self::always(slot, moment, fault) }
    }

    pub fn unless(mut self, variable: &str, value: &str) -> Self {
        self.unless.push((variable.into(), value.into()));
        self
    }

    pub fn under(self, token: Token) -> Self {
        Self { under: Some(token), ..self }
    }
}
