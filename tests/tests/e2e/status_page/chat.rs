//! The chat's history, controls and errors, and a long answer.

use serde_json::json;

use super::HOSTILE;
use super::browser::Browser;
use super::scripted_api::ScriptedApi;

const ANSWER: &str = ".turn:last-child .answer";
const OUTCOME: &str = ".turn:last-child .outcome";
const IS_AT_END: &str = "it.scrollTop > 0 && it.scrollHeight - it.clientHeight - it.scrollTop < 2";

/// Waits for the turn to end, or for its message to come back.
fn ask(browser: &mut Browser, message: &str) {
    browser.say(message);
    wait_for_the_end(browser);
}

fn wait_for_the_end(browser: &mut Browser) {
    browser.wait_until("#stop", "it.ariaDisabled === 'true'");
}

fn draft(browser: &mut Browser) -> String {
    browser.on("#prompt", "it.value").as_str().unwrap().into()
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_holds_a_conversation() {
    let mut browser = Browser::start();
    let api = ScriptedApi::open_in(&mut browser);
    for check in [
        turns_stay_and_are_sent_again,
        enter_sends_unless_it_adds_a_line_or_ends_a_composition,
        a_double_click_acts_once_and_keeps_the_focus,
        a_turn_without_an_answer_gives_its_message_back,
        errors_are_in_our_words,
        code_and_answers_are_copied,
        a_phone_shows_the_state_beside_the_message,
    ] {
        check(&mut browser, &api);
        browser.click("#new-chat");
        browser.wait_for("#log", "Try the model");
    }
    api.close();
}

fn turns_stay_and_are_sent_again(browser: &mut Browser, api: &ScriptedApi) {
    let first = format!("灯台 🌊 {HOSTILE}");
    ask(browser, &first);
    assert!(browser.text(OUTCOME).starts_with("2 tokens in"));
    assert_eq!(browser.text(".thinking"), "Reasoning");
    browser.click(".thinking summary");
    assert_eq!(browser.text(".reasoning"), HOSTILE);

    browser.on("#system", "it.value = 'Be brief.'");
    ask(browser, "**second**");
    let history = [format!("user: {first}"), format!("assistant: {first}")];
    let expected = ["system: Be brief.", &history[0], &history[1], "user: **second**"];
    assert_eq!(api.messages(), expected);
    assert_eq!([browser.text(".answer"), browser.text(ANSWER)], [&first, "second"]);
    browser.assert_no_markup();
    browser.assert_fits_every_screen();

    browser.click(".turn:last-child .retry");
    wait_for_the_end(browser);
    assert_eq!((api.request_count(), browser.on("#turns", "it.children.length")), (3, json!(2)));
    assert_eq!(api.messages(), expected);

    browser.on("#system", "it.value = ''");
    browser.click("#new-chat");
    ask(browser, "third");
    assert_eq!(api.messages(), ["user: third"]);
}

fn enter_sends_unless_it_adds_a_line_or_ends_a_composition(
    browser: &mut Browser,
    api: &ScriptedApi,
) {
    browser.type_into("#prompt", "one");
    browser.press_enter(true);
    let composition = json!({"text": "に", "selectionStart": 1, "selectionEnd": 1});
    browser.call("Input.imeSetComposition", composition);
    browser.call("Input.dispatchKeyEvent", json!({"type": "rawKeyDown", "key": "Enter"}));
    browser.call("Input.insertText", json!({"text": "二"}));
    assert_eq!(draft(browser), "one\n二");
    browser.press_enter(false);
    wait_for_the_end(browser);
    assert_eq!((api.messages(), draft(browser)), (vec!["user: one\n二".into()], String::new()));
}

fn a_double_click_acts_once_and_keeps_the_focus(browser: &mut Browser, api: &ScriptedApi) {
    let before = api.request_count();
    let [send, stop] = ["#send", "#stop"].map(|button| browser.point(button));
    browser.type_into("#prompt", "stall");
    (1..=2).for_each(|count| browser.click_at(&send, count));
    browser.wait_for(ANSWER, "stall");
    assert_eq!((browser.text(OUTCOME), browser.focused_id()), (String::new(), json!("prompt")));

    // Neither Enter nor the second click may send what is typed meanwhile.
    browser.say("next");
    browser.click_at(&stop, 1);
    browser.wait_for(OUTCOME, "Stopped");
    browser.click_at(&stop, 2);
    assert_eq!((draft(browser), browser.focused_id()), ("next".into(), json!("prompt")));
    browser.wait_until("#in-flight", "it.textContent === '0'");
    assert_eq!(api.request_count(), before + 1);

    ask(browser, "next");
    assert_eq!(api.messages(), ["user: stall", "assistant: stall", "user: next"]);

    // A refusal puts the message back before the second click.
    browser.type_into("#prompt", "refuse");
    browser.click_at(&send, 1);
    browser.wait_for("#chat-error", "No answer");
    browser.click_at(&send, 2);
    wait_for_the_end(browser);
    assert_eq!(api.request_count(), before + 3);
}

fn a_turn_without_an_answer_gives_its_message_back(browser: &mut Browser, api: &ScriptedApi) {
    browser.say("wait");
    browser.type_into("#prompt", "typed meanwhile");
    browser.on("#prompt", "it.blur()");
    browser.call("Input.dispatchKeyEvent", json!({"type": "rawKeyDown", "key": "Escape"}));
    wait_for_the_end(browser);
    assert_eq!([draft(browser), browser.text("#turns")], ["wait\n\ntyped meanwhile", ""]);

    browser.say("ponder");
    browser.wait_for(".thinking", "Thinking…");
    browser.click("#stop");
    browser.wait_for(OUTCOME, "Stopped");
    assert_eq!(draft(browser), "ponder");
    ask(browser, "other");
    assert_eq!(api.messages(), ["user: other"]);
}

fn errors_are_in_our_words(browser: &mut Browser, api: &ScriptedApi) {
    for (message, words) in [
        ("refuse", HOSTILE),
        ("proxy", "a proxy in front of it, answered with error 502."),
        ("garble", "The server's answer could not be read."),
    ] {
        ask(browser, message);
        assert!(browser.text("#chat-error").contains(words), "{}", browser.text("#chat"));
        assert_eq!([draft(browser), browser.text("#turns")], [message, ""]);
        browser.assert_no_markup();
        browser.type_into("#prompt", "edited");
        assert_eq!(browser.text("#chat-error"), "");
    }
    ask(browser, "fail");
    assert_eq!(browser.text(OUTCOME), "Broke off. A rank went down.");
    ask(browser, "break");
    assert_eq!(browser.text(OUTCOME), "Broke off. The connection to the server was lost.");
    assert_eq!(api.messages(), ["user: fail", "assistant: fail", "user: break"]);
}

fn code_and_answers_are_copied(browser: &mut Browser, _: &ScriptedApi) {
    let paste = |browser: &mut Browser| {
        browser.on("#prompt", "it.select(), it.focus()");
        browser.call("Input.dispatchKeyEvent", json!({"type": "keyDown", "commands": ["paste"]}));
        draft(browser)
    };
    let (code, answer) = ("if a:\n\n\tb  ", "Run:\n```python\nif a:\n\n\tb  \n```");
    ask(browser, answer);
    for (button, expected) in [(".code .copy", code), ("footer .copy", answer)] {
        let point = browser.point(button);
        browser.click_at(&point, 1);
        browser.wait_until("#prompt", "document.activeElement !== it");
        browser.wait_for(button, "Copied");
        assert_eq!(paste(browser), expected);
        // A page from another machine has none over plain HTTP.
        browser.on("html", "delete Navigator.prototype.clipboard");
    }
}

fn a_phone_shows_the_state_beside_the_message(browser: &mut Browser, _: &ScriptedApi) {
    // What a keyboard leaves of the screen.
    browser.resize(360, 380);
    browser.click("#views [value=chat]");
    ask(browser, &"line\n".repeat(50));
    for selector in ["#state", "#prompt", "#send", OUTCOME] {
        let point = browser.point(selector);
        let is_seen = format!("document.elementFromPoint({}, {}) === it", point["x"], point["y"]);
        assert_eq!(browser.on(selector, &is_seen), true, "{selector}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn a_long_fast_answer_is_laid_out_by_the_frame_and_can_be_stopped() {
    let mut browser = Browser::start();
    let api = ScriptedApi::open_in(&mut browser);
    let count_frames = "(function count() { it.frames = (it.frames ?? 0) + 1; \
        requestAnimationFrame(count) })()";
    let has_token = |number: u64| format!("it.textContent.includes('t{number} ')");
    let before = browser.layout_count();
    browser.on("html", count_frames);
    browser.say("endless");
    browser.wait_until(".answer", &has_token(3000));
    let layouts = browser.layout_count() - before;
    let frames = browser.on("html", "it.frames").as_u64().unwrap();
    let tokens = |browser: &mut Browser| {
        browser.on(".answer", "it.textContent.match(/t\\d+/g).length").as_u64().unwrap()
    };
    // Typing and sending force a few.
    assert!(layouts <= frames + 10, "{layouts} layouts in {frames} frames");
    assert!(layouts * 10 < tokens(&mut browser), "{layouts} layouts");
    assert_eq!(browser.on("#log", IS_AT_END), true);

    // A reader who scrolls up is left there.
    browser.on("#log", "new Promise((done) => { it.scrollTop = 40; it.onscroll = done })");
    browser.wait_for("#latest", "Latest");
    let later = tokens(&mut browser).next_multiple_of(10) + 100;
    browser.wait_until(".answer", &has_token(later));
    assert_eq!(browser.on("#log", "it.scrollTop"), 40);
    browser.click("#latest");
    browser.wait_until(".answer", &has_token(later + 200));
    assert_eq!(browser.on("#log", IS_AT_END), true);

    let stop = browser.point("#stop");
    browser.click_at(&stop, 1);
    browser.wait_for(OUTCOME, "Stopped");
    browser.wait_for("#unfinished", "1 cancelled");
    let is_whole = "it.textContent.match(/t\\d+/g).every((token, index) => token === `t${index}`)";
    assert_eq!(browser.on(".answer", is_whole), true);
    api.close();
}
