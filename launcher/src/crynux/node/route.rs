//! Which side runs a task.

use std::fmt;

use crate::crynux::task::TaskError;

/// What is known of the bytes that we would give for a task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    /// A record of `verify` covers it.
    Verified,
    /// It is a download, which has no bytes to agree on.
    Download,
    /// They should be stock's, but no record says so.
    Unverified(String),
    /// We can answer, where stock only fails. No stock bytes exist to outvote ours.
    BeyondStock(&'static str),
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
pub fn route(standing: &Standing, has_delegate: bool) -> Route {
    match standing {
        Standing::Verified | Standing::Download => Route::Native,
        Standing::Failing(error) if error.is_damage => Route::Refuse(error.clone()),
        _ if has_delegate => Route::Delegate,
        Standing::Unverified(_) | Standing::BeyondStock(_) => Route::Native,
        Standing::Differs(why) => Route::Refuse(TaskError::execution(why)),
        Standing::Failing(error) => Route::Refuse(error.clone()),
    }
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Verified => f.write_str("a verification covers it"),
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
    fn every_standing_has_its_route() {
        let damaged = TaskError::damaged_model("damaged");
        let absent = TaskError::model_not_downloaded("absent");
        for (standing, with_delegate, alone) in [
            (Standing::Verified, Route::Native, Route::Native),
            (Standing::Download, Route::Native, Route::Native),
            (Standing::Unverified("no record".into()), Route::Delegate, Route::Native),
            (Standing::BeyondStock("stops"), Route::Delegate, Route::Native),
            (
                Standing::Differs("tied"),
                Route::Delegate,
                Route::Refuse(TaskError::execution("tied")),
            ),
            (Standing::Failing(absent.clone()), Route::Delegate, Route::Refuse(absent)),
            (
                Standing::Failing(damaged.clone()),
                Route::Refuse(damaged.clone()),
                Route::Refuse(damaged),
            ),
        ] {
            assert_eq!((route(&standing, true), route(&standing, false)), (with_delegate, alone));
        }
    }
}
