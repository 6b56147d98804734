//! Decides whether a task runs natively or on the delegate.

use std::fmt;

use crate::crynux::task::{TaskError, TaskErrorKind};
use crate::crynux::verify::Uncovered;

/// What is known of whether our result for a task would be the stock worker's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parity {
    /// The records cover it.
    Verified,
    /// They do, but it has no room beside the delegate, which should keep the model.
    LoadedOnDelegate,
    /// It is a download, which has no bytes to agree on.
    Download,
    /// The result should be the stock worker's, but no record says so.
    Unverified(String),
    /// We can answer, where stock only fails. No stock bytes exist to outvote ours.
    BeyondStock(&'static str),
    /// The result is known to differ from the stock worker's.
    Differs(&'static str),
    /// We would reject it, cannot run it, or have tried and failed.
    Failing(TaskError),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    Native,
    Delegate,
    Refuse(TaskError),
}

/// With a delegate we give no verdict of our own, and no bytes that were not verified.
pub fn route(parity: &Parity, has_delegate: bool) -> Route {
    match parity {
        Parity::Verified | Parity::Download => Route::Native,
        Parity::Failing(error) if error.is_damaged_model => Route::Refuse(error.clone()),
        _ if has_delegate => Route::Delegate,
        Parity::LoadedOnDelegate | Parity::Unverified(_) | Parity::BeyondStock(_) => Route::Native,
        Parity::Differs(why) => Route::Refuse(TaskError::execution(why)),
        Parity::Failing(error) => Route::Refuse(error.clone()),
    }
}

impl Parity {
    pub fn from_records(covered: Result<(), Uncovered>) -> Self {
        covered.map_or_else(|why| Self::Unverified(why.to_string()), |()| Self::Verified)
    }

    /// Like `Display`, but with nothing of the task's text.
    pub fn summary(&self) -> String {
        match self {
            Self::Failing(error) if error.kind == TaskErrorKind::Execution => {
                error.public_detail().into()
            }
            Self::Failing(error) => error.kind.to_string(),
            parity => parity.to_string(),
        }
    }
}

impl fmt::Display for Parity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Verified => f.write_str("a verification covers it"),
            Self::LoadedOnDelegate => f.write_str(
                "the stock worker has this model loaded, and a recent task has needed it there",
            ),
            Self::Download => f.write_str("it downloads a language model"),
            Self::Unverified(why) => f.write_str(why),
            Self::BeyondStock(why) | Self::Differs(why) => f.write_str(why),
            Self::Failing(error) => f.write_str(&error.detail),
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "runs natively",
            Self::Delegate => "goes to the delegate",
            Self::Refuse(_) => "is refused",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_parity_has_its_route() {
        let damaged = TaskError::damaged_model("damaged");
        let absent = TaskError::model_not_downloaded("absent");
        for (parity, with_delegate, alone) in [
            (Parity::Verified, Route::Native, Route::Native),
            (Parity::LoadedOnDelegate, Route::Delegate, Route::Native),
            (Parity::Download, Route::Native, Route::Native),
            (Parity::Unverified("no record".into()), Route::Delegate, Route::Native),
            (Parity::BeyondStock("stops"), Route::Delegate, Route::Native),
            (Parity::Differs("tied"), Route::Delegate, Route::Refuse(TaskError::execution("tied"))),
            (Parity::Failing(absent.clone()), Route::Delegate, Route::Refuse(absent)),
            (
                Parity::Failing(damaged.clone()),
                Route::Refuse(damaged.clone()),
                Route::Refuse(damaged),
            ),
        ] {
            assert_eq!((route(&parity, true), route(&parity, false)), (with_delegate, alone));
        }
    }
}
