//! Each transport's check as a row of a table, for the commands that show them.

use crynux_protocol::links::{LinkCheck, Transport};
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct TransportReport {
    pub transport: Transport,
    /// Why it cannot be used.
    pub failure: Option<String>,
    /// The time of an all-gather of 10 KiB.
    pub latency_us: Option<f64>,
    /// What a rank receives in an all-gather of 16 MiB.
    pub gb_per_s: Option<f64>,
    pub carries_small: bool,
    pub carries_large: bool,
}

impl TransportReport {
    pub const TITLES: [&str; 5] = ["Transport", "Check", "Latency µs", "GB/s", "Chosen for"];

    /// One for every transport, unless the ranks have none. `checks` lacks those that were left
    /// out, by `--exchange` or after a failure that may have been another's.
    pub fn of_all(checks: &[LinkCheck]) -> Vec<Self> {
        let report = |transport| {
            let check = checks.iter().find(|check| check.transport == transport);
            let speed = check.and_then(|check| check.speed);
            Self {
                transport,
                failure: check.map_or(Some(Self::LEFT_OUT.into()), |check| check.failure.clone()),
                latency_us: speed.map(|speed| speed.latency_s * 1e6),
                gb_per_s: speed.map(|speed| speed.bytes_per_s / 1e9),
                carries_small: check.is_some_and(|check| check.carries_small),
                carries_large: check.is_some_and(|check| check.carries_large),
            }
        };
        Transport::ALL.into_iter().filter(|_| !checks.is_empty()).map(report).collect()
    }

    const LEFT_OUT: &str = "left out";

    /// Why it failed, if it was tried.
    pub fn cause(&self) -> Option<&str> {
        self.failure.as_deref().filter(|&failure| failure != Self::LEFT_OUT)
    }

    /// The cells under [`Self::TITLES`].
    pub fn cells(&self) -> Vec<String> {
        let figure = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.1}"));
        let chosen = match (self.carries_small, self.carries_large) {
            (true, true) => "all sizes",
            (true, false) => "small messages",
            (false, true) => "large messages",
            (false, false) => "-",
        };
        let check = self.failure.clone().unwrap_or("passed".into());
        vec![
            self.transport.to_string(),
            check,
            figure(self.latency_us),
            figure(self.gb_per_s),
            chosen.into(),
        ]
    }
}
