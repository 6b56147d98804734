//! `bench serve`, against `serve` and against a mock of other servers.

mod failures;
mod mock;
mod other_servers;
mod our_server;

use crynux_tests::Launch;

/// `options` are separated by spaces.
fn bench(url: &str, options: &str) -> Launch {
    Launch::new("bench").arg("serve").option("--url", url).args(options.split_whitespace())
}
