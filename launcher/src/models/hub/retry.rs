//! When a request that has failed is made again.

use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use ureq::http::{HeaderMap, StatusCode};

use super::HubError;
use super::settings::Settings;

const ATTEMPTS: u32 = 4;
const MOST_WAITS: u32 = 5;
/// For one request. The hub counts requests in windows of five minutes, and a launcher that waits
/// for this one's lock gives up after ten.
const LONGEST_WAIT: Duration = Duration::from_secs(9 * 60);

/// Why one attempt failed.
pub(super) enum Failure {
    /// Another attempt may succeed.
    Passing(String),
    /// The server wants a pause, and may have said how long.
    Busy(StatusCode, Option<Duration>),
    Final(HubError),
}

impl From<HubError> for Failure {
    fn from(error: HubError) -> Failure {
        Failure::Final(error)
    }
}

impl Failure {
    pub fn of_answer(status: StatusCode, headers: &HeaderMap) -> Failure {
        match asked_wait(status, headers, Utc::now()) {
            None if status != StatusCode::TOO_MANY_REQUESTS => {
                passing(format!("it answered {status}"))
            }
            wait => Failure::Busy(status, wait),
        }
    }
}

pub(super) fn passing(cause: impl ToString) -> Failure {
    Failure::Passing(cause.to_string())
}

pub(super) struct Retries<'a> {
    settings: &'a Settings,
    /// Without any password.
    endpoint: String,
    /// The end of the last wait that was announced, since parallel downloads meet the same limit.
    announced: Mutex<Instant>,
}

impl<'a> Retries<'a> {
    pub fn new(settings: &'a Settings, endpoint: String) -> Self {
        Self { settings, endpoint, announced: Mutex::new(Instant::now()) }
    }

    pub fn run<T>(
        &self,
        what: &str,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T, HubError> {
        let (mut failures, mut waits, mut waited) = (0, 0, Duration::ZERO);
        let unit = self.settings.retry_unit;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Passing(cause)) if failures + 1 == ATTEMPTS => {
                    let endpoint = self.endpoint.clone();
                    return Err(HubError::Network { what: what.into(), endpoint, cause });
                }
                Err(Failure::Passing(cause)) => {
                    tracing::debug!("retrying {what}: {cause}");
                    // A quarter of a second, then one, then four.
                    thread::sleep(unit / 4 * 4u32.pow(failures));
                    failures += 1;
                }
                Err(Failure::Busy(status, asked)) => {
                    // The server rounds to whole seconds, so one is added.
                    let wait = asked.map_or(unit * 2u32.pow(waits + 1), |asked| asked + unit);
                    (waits, waited) = (waits + 1, waited + wait);
                    if waits > MOST_WAITS || waited > LONGEST_WAIT {
                        return Err(self.busy(what, status, asked));
                    }
                    self.announce(what, status, wait);
                    thread::sleep(wait);
                }
            }
        }
    }

    fn announce(&self, what: &str, status: StatusCode, wait: Duration) {
        let mut announced = self.announced.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        if now >= *announced || now + wait > *announced + self.settings.retry_unit {
            *announced = now + wait;
            let (endpoint, seconds) = (&self.endpoint, wait.as_secs());
            tracing::warn!("{endpoint} answered {status} for {what}; waiting {seconds} s");
        }
    }

    fn busy(&self, what: &str, status: StatusCode, asked: Option<Duration>) -> HubError {
        let when = asked.map_or("later".into(), |wait| format!("in {} s", wait.as_secs().max(1)));
        let mut advice = format!("run again {when} (downloads resume)");
        if status == StatusCode::TOO_MANY_REQUESTS && self.settings.token.is_none() {
            advice += &format!(", or {} for a higher rate limit", self.settings.token_advice());
        }
        HubError::Busy { what: what.into(), endpoint: self.endpoint.clone(), status, advice }
    }
}

/// As in huggingface_hub, a quota that is used up outranks `Retry-After`.
fn asked_wait(status: StatusCode, headers: &HeaderMap, now: DateTime<Utc>) -> Option<Duration> {
    let values = |name| headers.get_all(name).into_iter().filter_map(|it| it.to_str().ok());
    // Each reads `"api";r=0;t=55`: the requests that remain, and the seconds until more do.
    let until_reset = |quota: &str| {
        let field = |name: &str| {
            let mut pairs = quota.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| key.trim() == name)?.1.trim().parse::<u32>().ok()
        };
        field("t").filter(|_| field("r") == Some(0) && status == StatusCode::TOO_MANY_REQUESTS)
    };
    let retry_after = |value: &str| {
        let until = |date: DateTime<_>| (date.timestamp() - now.timestamp()).max(0).try_into().ok();
        value.trim().parse().ok().or_else(|| until(DateTime::parse_from_rfc2822(value).ok()?))
    };
    let reset = values("ratelimit").flat_map(|list| list.split(',')).filter_map(until_reset).max();
    let seconds: u32 = reset.or_else(|| values("retry-after").find_map(retry_after))?;
    Some(Duration::from_secs(seconds.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_the_spent_quota_s_or_else_retry_after() {
        let now = DateTime::parse_from_rfc3339("2026-03-02T10:00:00Z").unwrap().to_utc();
        for (status, quota, retry_after, seconds) in [
            (429, r#""api";r=0;t=55"#, "20", Some(55)),
            (429, r#""api"; r = 9; t = 99, "resolvers"; r = 0; t = 7"#, "", Some(7)),
            (429, r#""api";r=3;t=55"#, "20", Some(20)),
            (503, r#""api";r=0;t=55"#, "20", Some(20)),
            (429, "", "Mon, 02 Mar 2026 10:01:30 GMT", Some(90)),
            (429, "", "Mon, 02 Mar 2026 09:00:00 GMT", Some(0)),
            (429, "t=;r=0", "-1", None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("ratelimit", quota.parse().unwrap());
            headers.insert("retry-after", retry_after.parse().unwrap());
            let wait = asked_wait(StatusCode::from_u16(status).unwrap(), &headers, now);
            assert_eq!(wait, seconds.map(Duration::from_secs), "{quota} {retry_after}");
        }
    }
}
