use std::time::{Duration, Instant};

use super::fixture::World;
use crate::models::hub::fetch::fetch_repo;
use crate::models::hub::{HubError, Need};

fn impatient() -> World {
    let mut world = World::new();
    world.settings.retry_unit = Duration::from_millis(1);
    world
}

#[test]
fn each_kind_of_request_waits_as_long_as_it_is_told() {
    let world = impatient();
    world.hub.state().refusals = vec![
        ("/storage/", "503 Unavailable\r\nretry-after: 1"),
        ("/resolve/", "429 Slow\r\nretry-after: 1"),
        ("/api/", "429 Slow\r\nratelimit: \"api\";r=0;t=1"),
    ];
    let start = Instant::now();
    world.assert_fetches_the_model();
    assert!(start.elapsed() >= Duration::from_secs(3));
}

#[test]
fn a_rate_limit_is_waited_for_only_so_long_and_then_named() {
    for (head, requests, advice) in [
        ("429 Slow\r\nretry-after: 3600", 1, "run again in 3600 s"),
        ("429 Slow\r\nretry-after: 0", 6, "HF_TOKEN"),
        ("429 Slow", 6, "run again later"),
    ] {
        let mut world = impatient();
        world.settings.token = None;
        world.hub.state().refusals = vec![("/", head); 10];
        let error = world.fetch(Need::Config).unwrap_err();
        let text = error.to_string();
        assert!(text.contains("429") && text.contains(advice), "{text}");
        assert!(!text.contains("connection") && !error.is_absent(), "{text}");
        assert_eq!(world.hub.state().requests.len(), requests);
    }
}

#[test]
fn weights_that_the_disk_cannot_hold_are_not_started() {
    let world = World::new();
    world.hub.state().exaggeration = 1 << 60;
    let error = world.fetch(Need::Model).unwrap_err();
    assert!(matches!(error, HubError::NoRoom { .. }), "{error}");
    assert_eq!(world.offsets(), [0; 0]);
}

#[test]
fn only_a_name_that_could_be_a_private_model_s_brings_up_the_token() {
    let mut world = World::new();
    world.settings.token = None;
    // Tests run in the crate's folder, which has `src`.
    for (name, is_like_an_id) in [("src/qwen", false), ("qwen", false), ("owner/qwen", true)] {
        for head in ["401 No", "403 No", "404 No"] {
            world.hub.state().refusals = vec![("/api/", head)];
            let error = fetch_repo(name, Need::Config, &world.settings).unwrap_err().to_string();
            assert!(error.starts_with(&format!("there is no folder {name}")), "{error}");
            assert_eq!(error.contains("HF_TOKEN"), is_like_an_id, "{error}");
        }
    }
}
