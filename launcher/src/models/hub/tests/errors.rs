//! Tests of rate limits, full disks and unknown models.

use std::time::{Duration, Instant};

use super::fixture::Fixture;
use crate::models::hub::fetch::fetch_repo;
use crate::models::hub::{FetchScope, HubError};

fn with_fast_retries() -> Fixture {
    let mut fixture = Fixture::new();
    fixture.settings.backoff_unit = Duration::from_millis(1);
    fixture
}

#[test]
fn each_kind_of_request_honours_retry_after() {
    let fixture = with_fast_retries();
    fixture.hub.state().error_responses = vec![
        ("/storage/", "503 Unavailable\r\nretry-after: 1"),
        ("/resolve/", "429 Slow\r\nretry-after: 1"),
        ("/api/", "429 Slow\r\nratelimit: \"api\";r=0;t=1"),
    ];
    let start = Instant::now();
    fixture.assert_fetches_the_model();
    assert!(start.elapsed() >= Duration::from_secs(3));
}

#[test]
fn a_rate_limit_is_waited_for_only_so_long_and_then_named() {
    for (head, requests, advice) in [
        ("429 Slow\r\nretry-after: 3600", 1, "run again in 3600 s"),
        ("429 Slow\r\nretry-after: 0", 6, "HF_TOKEN"),
        ("429 Slow", 6, "run again later"),
    ] {
        let mut fixture = with_fast_retries();
        fixture.settings.token = None;
        fixture.hub.state().error_responses = vec![("/", head); 10];
        let error = fixture.fetch(FetchScope::Config).unwrap_err();
        let text = error.to_string();
        assert!(text.contains("429") && text.contains(advice), "{text}");
        assert!(!text.contains("connection") && !error.is_not_found(), "{text}");
        assert_eq!(fixture.hub.state().requests.len(), requests);
    }
}

#[test]
fn weights_that_the_disk_cannot_hold_are_not_started() {
    let fixture = Fixture::new();
    fixture.hub.state().extra_size = 1 << 60;
    let error = fixture.fetch(FetchScope::Model).unwrap_err();
    assert!(matches!(error, HubError::NoSpace { .. }), "{error}");
    assert_eq!(fixture.offsets(), [0; 0]);
}

#[test]
fn a_token_is_suggested_only_for_a_name_that_could_be_private() {
    let mut fixture = Fixture::new();
    fixture.settings.token = None;
    // Tests run in the crate's folder, which has `src`.
    for (name, is_like_an_id) in [("src/qwen", false), ("qwen", false), ("owner/qwen", true)] {
        for head in ["401 No", "403 No", "404 No"] {
            fixture.hub.state().error_responses = vec![("/api/", head)];
            let error =
                fetch_repo(name, FetchScope::Config, &fixture.settings).unwrap_err().to_string();
            assert!(error.starts_with(&format!("there is no folder {name}")), "{error}");
            assert_eq!(error.contains("HF_TOKEN"), is_like_an_id, "{error}");
        }
    }
}
