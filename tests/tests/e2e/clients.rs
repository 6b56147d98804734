//! The official `openai` and `anthropic` packages, pydantic-ai and a JSON Schema validator judge
//! `serve`. Their cases are in `scripts/reference/client`.

use std::fs;

use crynux_tests::{Finished, Launch, Served, Tiny, python};
use serde_json::Value;

const KEY: &str = "sesame";

#[test]
fn the_official_clients_pass() {
    let random = Tiny::get().model("llama");
    let [reciter, agent] = ["scripted_model", "agent_model"].map(|writer| {
        let folder = tempfile::tempdir().unwrap();
        python::launch(&format!("reference.client.{writer}")).arg(folder.path()).succeeds();
        folder
    });
    let serve = |ranks| Launch::new("serve").on_cpu(ranks).option("--api-key", KEY);
    let served =
        Served::start(serve(2).option("--model", &random).option("--model", reciter.path()));
    let for_agents = Served::start(serve(1).option("--model", agent.path()));

    let Finished { status, stderr, .. } = python::launch("unittest")
        .args(["discover", "--start-directory", "reference/client", "--top-level-directory", "."])
        .env("SERVER_URL", &served.url)
        .env("SERVER_KEY", KEY)
        .env("RANDOM_MODEL", &random)
        .env("RECITER", reciter.path())
        // All that a user sets.
        .env("OPENAI_BASE_URL", format!("{}/v1", for_agents.url))
        .env("OPENAI_API_KEY", KEY)
        .env("ANTHROPIC_BASE_URL", &for_agents.url)
        .env("ANTHROPIC_API_KEY", KEY)
        .env("no_proxy", "127.0.0.1")
        .finish();
    let has_passed = status.success() && !stderr.contains("Ran 0 tests");
    assert!(has_passed, "{stderr}\n{}", for_agents.launch.stderr());
}

/// Random weights take the oddest paths through a grammar.
#[test]
fn answers_pass_an_outside_validator() {
    let model = Tiny::get().copy_of("llama");
    // The prompt holds the schema, at a token for each byte.
    let path = model.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["max_position_embeddings"] = 4096.into();
    fs::write(path, config.to_string()).unwrap();
    let served = Served::start(Launch::new("serve").on_cpu(1).option("--model", model.path()));
    let check = python::launch("reference.client.validate").arg(&served.url);
    check.args(["--count", "40", "--max-tokens", "300", "--no-tools"]).succeeds();
}
