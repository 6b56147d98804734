//! Two replicas of stand-in ranks, which hold two models, fail and replay.

use crynux_tests::injection::{Fault, Injection, Moment};
use crynux_tests::{Launch, Mode, Process, Served};
use serde_json::{Value, json};

use super::browser::Browser;
use crate::stand_ins::{Rig, wait_until};

/// The process of a replica's only rank.
fn rank(served: &Served, replica: usize) -> Process {
    let status = served.get("/status").json();
    let plans = status["other_plans"].as_array().unwrap().iter().chain([&status["plan"]]);
    let mut ranks = plans.flat_map(|plan| plan["ranks"].as_array().unwrap());
    Process(ranks.find(|rank| rank["replica"] == replica).unwrap()["pid"].as_u64().unwrap() as u32)
}

fn wait_for_restarts(served: &Served, restarts: u32) -> Value {
    let mut status = Value::Null;
    wait_until(|| {
        status = served.get("/status").json();
        status["restarts"] == restarts && status["replicas"] == json!(["serving", "serving"])
    });
    status
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_shows_every_replica_the_newest_fault_and_a_replay() {
    let mut browser = Browser::start();
    // The first run and its replay both pause before token 10.
    let rig = Rig::new(&[
        Injection::always(0, Moment::Token(10), Fault::Raise(libc::SIGSTOP)),
        Injection::once(0, Moment::Token(20), Fault::Raise(libc::SIGKILL)),
    ]);
    let other = Rig::new(&[]);
    other.write("chat_template.jinja", "{{ messages[-1].content }}");
    let serve = Launch::new("serve").on_cpu(2).args(["--replicas", "2", "--step-timeout", "600"]);
    let serve = serve.args(["--numerics", "reference", "--max-output-tokens", "30"]);
    let served =
        Served::start(other.with_model(rig.with_model(rig.with_stand_ins(serve, Mode::DeviceMap))));
    wait_for_restarts(&served, 0);
    browser.open(&served.url);
    browser.wait_for("#state", "Serving");
    assert_eq!(browser.text("#fault"), "");

    let continue_after_pause = |pauses: usize| {
        wait_until(|| rig.count("Token(10)")[0] == pauses);
        let paused = rank(&served, 0);
        wait_until(|| {
            paused.signal(libc::SIGCONT);
            rig.count("Token(11)")[0] == pauses
        });
    };
    browser.on("#model", "it.selectedIndex = 1");
    browser.say("w4 w5");
    continue_after_pause(1);
    let replay = "Replaying 1 interrupted task: 10 of 20 tokens computed again.";
    browser.wait_for("#activity", replay);
    assert_eq!([browser.text("#state"), browser.text("#replay")], ["Replaying", replay]);
    continue_after_pause(2);
    browser.wait_for(".outcome", "30 tokens in");
    browser.wait_for("#state", "Serving");
    assert_eq!([browser.text("#activity"), browser.text("#replay")], ["", ""]);

    let names = browser.on("#model", "[it[1].value, it[0].value]");
    let headings = "[...it.querySelectorAll('h3')].map((heading) => heading.textContent)";
    assert_eq!(browser.on("#plan", headings), names);
    assert_eq!(browser.text("#ranks-up"), "2 of 2 ranks serving");
    assert_eq!(served.get("/metrics").text().matches("rank_serving{").count(), 2);

    for (replica, restarts) in [(1, 2), (0, 3)] {
        let before = browser.on("html", "Date.now()").as_i64().unwrap();
        rank(&served, replica).signal(libc::SIGKILL);
        let fault = wait_for_restarts(&served, restarts)["last_fault"].take();
        assert_eq!((&fault["replica"], &fault["outcome"]), (&json!(replica), &json!("recovered")));
        assert!(fault["at"].as_i64().unwrap() >= before, "{fault}");
    }
    browser.wait_for("#restarts", "3");
    browser.wait_for("#fault", "Recovered in");
    let time = r"/^\d\d:\d\d:\d\d, \d+ s ago · replica 0$/.test(it.textContent)";
    assert_eq!(browser.on("#fault-time", time), true, "{}", browser.text("#fault"));
    browser.assert_fits_every_screen();

    // An error about the server goes when the server is back.
    browser.set_offline(true);
    browser.say("w4");
    browser.wait_for("#chat-error", "No answer. The server does not answer.");
    browser.wait_for("#state", "Offline");
    assert_eq!(browser.text("#notice"), "The server does not answer. Trying again.");
    browser.set_offline(false);
    browser.wait_for("#state", "Serving");
    assert_eq!([browser.text("#chat-error"), browser.text("#notice")], ["", ""]);
    assert_eq!(browser.on("#prompt", "it.value"), "w4");
}
