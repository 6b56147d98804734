//! A hub that asks for a pause gets one, which the user is told of and can end.

use crynux_tests::Launch;

use crate::node::web::Web;

#[test]
fn a_wait_is_announced_and_a_signal_ends_it() {
    let hub = Web::start(|_| ("429 Too Many Requests\r\nretry-after: 300".into(), vec![]));
    let cache = tempfile::tempdir().unwrap();
    for (launch, signal) in [
        (Launch::new("download"), libc::SIGINT),
        (
            Launch::new("serve").on_cpu(1).args(["--listen", "127.0.0.1:0", "--model"]),
            libc::SIGTERM,
        ),
    ] {
        let mut running = (launch.arg("owner/model").option("--cache-dir", cache.path()))
            .env("HF_ENDPOINT", format!("http://{}", hub.address))
            .env("no_proxy", "127.0.0.1")
            .env("HF_HUB_OFFLINE", "")
            .env("CRYNUX_LAUNCH_OFFLINE", "")
            .start();
        running.wait_until(|it| it.stderr().contains("waiting 301 s"));
        running.process().signal(signal);
        running.finish();
    }
    // A wait that had run to its end would have asked again.
    assert_eq!(hub.requests().len(), 2);
}
