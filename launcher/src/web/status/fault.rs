//! The newest fault of any replica, and what became of it.

use serde::Serialize;

use super::truncated;
use crate::engine::Status;
use crate::ranks::supervisor::GroupState;

#[derive(Debug, Serialize)]
pub(super) struct FaultView {
    cause: String,
    /// What the supervisor set out to do about it.
    response: Option<String>,
    replica: usize,
    /// In milliseconds since 1970.
    at: i64,
    /// The page does not work this out, since a browser's clock may differ from ours.
    seconds_ago: u64,
    outcome: Outcome,
    /// How long the replica took to serve again, if it has.
    recovery_seconds: Option<f64>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Recovering,
    Recovered,
    /// The replica is healthy, but has not served a model since.
    NoModel,
    Halted,
}

impl FaultView {
    pub fn newest(engine: &Status) -> Option<Self> {
        let faults = engine.groups.iter().filter_map(|it| Some((it, it.last_fault.as_ref()?)));
        let (group, fault) = faults.max_by_key(|(_, fault)| fault.at)?;
        let age = fault.at.elapsed();
        Some(Self {
            cause: truncated(&fault.cause),
            response: fault.response.as_deref().map(Into::into),
            replica: group.replica,
            at: (chrono::Utc::now() - age).timestamp_millis(),
            seconds_ago: age.as_secs(),
            outcome: match group.state {
                GroupState::Halted => Outcome::Halted,
                _ if fault.served_at.is_some() => Outcome::Recovered,
                GroupState::Unused | GroupState::Vacant => Outcome::NoModel,
                _ => Outcome::Recovering,
            },
            recovery_seconds: fault.served_at.map(|served| (served - fault.at).as_secs_f64()),
        })
    }
}
