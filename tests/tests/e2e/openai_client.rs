//! The official `openai` package drives `serve`. Its cases are in `scripts/reference/client`.

use crynux_tests::{Finished, Launch, Served, Tiny, python};

const KEY: &str = "sesame";

#[test]
fn the_official_client_passes() {
    let (random, scripted_model) = (Tiny::get().model("llama"), tempfile::tempdir().unwrap());
    python::launch("reference.client.scripted_model").arg(scripted_model.path()).succeeds();
    let serve = Launch::new("serve").on_cpu(2).option("--api-key", KEY);
    let served =
        Served::start(serve.option("--model", &random).option("--model", scripted_model.path()));

    let Finished { status, stderr, .. } = python::launch("unittest")
        .args(["discover", "--start-directory", "reference/client", "--top-level-directory", "."])
        .env("SERVER_URL", &served.url)
        .env("SERVER_KEY", KEY)
        .env("RANDOM_MODEL", &random)
        .env("RECITER", scripted_model.path())
        .finish();
    let has_passed = status.success() && !stderr.contains("Ran 0 tests");
    assert!(has_passed, "{stderr}\n{}", served.launch.stderr());
}
