//! Retries failed requests with backoff, and honours rate limits.

use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use ureq::http::{HeaderMap, StatusCode};

use super::HubError;
use super::settings::HubSettings;

const MAX_ATTEMPTS: u32 = 4;
const MAX_WAITS: u32 = 5;
/// The limit for one request. The hub counts requests in windows of five minutes, and a launcher
/// that waits for this process's lock gives up after ten.
const MAX_TOTAL_WAIT: Duration = Duration::from_secs(9 * 60);

/// Why one attempt failed.
pub(super) enum RequestError {
    /// Another attempt may succeed.
    Transient(String),
    /// The server asks us to wait, and may have said how long.
    Throttled(StatusCode, Option<Duration>),
    Fatal(HubError),
}

impl From<HubError> for RequestError {
    fn from(error: HubError) -> RequestError {
        RequestError::Fatal(error)
    }
}

impl RequestError {
    pub fn from_response(status: StatusCode, headers: &HeaderMap) -> RequestError {
        match requested_wait(status, headers, Utc::now()) {
            None if status != StatusCode::TOO_MANY_REQUESTS => {
                transient(format!("it returned {status}"))
            }
            wait => RequestError::Throttled(status, wait),
        }
    }
}

pub(super) fn transient(cause: impl ToString) -> RequestError {
    RequestError::Transient(cause.to_string())
}

pub(super) struct RetryPolicy<'a> {
    settings: &'a HubSettings,
    /// The endpoint without any password, for messages.
    endpoint: String,
    /// When the last logged wait ends. Parallel downloads hit the same limit, and log it once.
    logged_until: Mutex<Instant>,
}

impl<'a> RetryPolicy<'a> {
    pub fn new(settings: &'a HubSettings, endpoint: String) -> Self {
        Self { settings, endpoint, logged_until: Mutex::new(Instant::now()) }
    }

    pub fn run<T>(
        &self,
        what: &str,
        mut attempt: impl FnMut() -> Result<T, RequestError>,
    ) -> Result<T, HubError> {
        let (mut failures, mut waits, mut waited) = (0, 0, Duration::ZERO);
        let unit = self.settings.backoff_unit;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(RequestError::Fatal(error)) => return Err(error),
                Err(RequestError::Transient(cause)) if failures + 1 == MAX_ATTEMPTS => {
                    let endpoint = self.endpoint.clone();
                    return Err(HubError::Network { what: what.into(), endpoint, cause });
                }
                Err(RequestError::Transient(cause)) => {
                    tracing::debug!("retrying {what}: {cause}");
                    // A quarter of a second, then one, then four.
                    thread::sleep(unit / 4 * 4u32.pow(failures));
                    failures += 1;
                }
                Err(RequestError::Throttled(status, requested)) => {
                    // The server rounds to whole seconds, so one is added.
                    let wait =
                        requested.map_or(unit * 2u32.pow(waits + 1), |requested| requested + unit);
                    (waits, waited) = (waits + 1, waited + wait);
                    if waits > MAX_WAITS || waited > MAX_TOTAL_WAIT {
                        return Err(self.throttled_error(what, status, requested));
                    }
                    self.log_wait(what, status, wait);
                    thread::sleep(wait);
                }
            }
        }
    }

    fn log_wait(&self, what: &str, status: StatusCode, wait: Duration) {
        let mut logged_until = self.logged_until.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        if now >= *logged_until || now + wait > *logged_until + self.settings.backoff_unit {
            *logged_until = now + wait;
            let (endpoint, seconds) = (&self.endpoint, wait.as_secs());
            tracing::warn!("{endpoint} returned {status} for {what}; waiting {seconds} s");
        }
    }

    fn throttled_error(
        &self,
        what: &str,
        status: StatusCode,
        requested: Option<Duration>,
    ) -> HubError {
        let when =
            requested.map_or("later".into(), |wait| format!("in {} s", wait.as_secs().max(1)));
        let mut advice = format!("run again {when} (downloads resume)");
        if status == StatusCode::TOO_MANY_REQUESTS && self.settings.token.is_none() {
            advice += &format!(", or {} for a higher rate limit", self.settings.token_advice());
        }
        HubError::Throttled { what: what.into(), endpoint: self.endpoint.clone(), status, advice }
    }
}

/// As in huggingface_hub, a quota that is used up takes precedence over `Retry-After`.
fn requested_wait(status: StatusCode, headers: &HeaderMap, now: DateTime<Utc>) -> Option<Duration> {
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
    fn the_wait_comes_from_a_spent_quota_or_else_from_retry_after() {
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
            let wait = requested_wait(StatusCode::from_u16(status).unwrap(), &headers, now);
            assert_eq!(wait, seconds.map(Duration::from_secs), "{quota} {retry_after}");
        }
    }
}
