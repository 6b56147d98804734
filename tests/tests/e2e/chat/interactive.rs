use crynux_tests::injection::{Fault, Injection, Moment};

use super::rig::{chat, chat_model};
use super::terminal::{PROMPT, Terminal};

const UP: &str = "\x1b[A";
const CTRL_A: &str = "\x01";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";

/// The rank stops itself within the first answer to the message `w2`. No answer has that token.
fn pause_at_w2() -> Injection {
    Injection::once(0, Moment::Token(3), Fault::Raise(libc::SIGSTOP)).under(2)
}

#[test]
fn a_conversation_is_typed_edited_and_kept() {
    let rig = chat_model(&[]);
    let Terminal { launch, keyboard: mut user } = Terminal::start(|it| chat(&rig, it));
    user.response();
    let first = user.ask("w4 w5");
    let answer = first.lines().next().unwrap();
    assert!(answer.contains(r"\u{1b}w") && !answer.contains('\x1b'), "{answer:?}");
    let second = user.ask("w6");

    // Each of these is the first message again.
    for keys in [
        format!("w5{CTRL_A}w4 "),
        UP.repeat(2),
        "\x1b[200~w4\rw5\x1b[201~".into(),
        "w4 w55\x7f".into(),
    ] {
        assert!(user.ask("/clear").contains("forgotten"));
        assert_eq!(user.ask(&keys), first, "{keys:?}");
    }
    user.ask("/clear");
    assert_ne!(user.ask("w6"), second, "the history is part of the prompt");
    user.ask("/clear");
    user.enter("w4\\");
    user.until("... ");
    assert_eq!(user.ask("w5"), first);

    // None of these changes the history.
    assert!(user.ask(&"w4 ".repeat(70)).contains("error: this message alone makes"));
    assert!(user.ask("/image a.png").contains("error: this model reads only text"));
    assert!(user.ask("/help").contains("/retry"));
    user.press(&format!("w8{CTRL_C}"));
    assert!(user.response().contains("Ctrl-D or /exit"));
    assert_eq!(user.ask("w6"), second);

    let retried = user.ask("/retry");
    assert!(!retried.ends_with(&second) && !retried.contains("error"), "{retried:?}");
    assert!(user.ask("w9").starts_with("\x1b[2m"), "reasoning is dimmed");
    user.enter("/exit");
    assert!(launch.finish().status.success() && user.is_cooked());
}

#[test]
fn ctrl_c_stops_the_answer_and_nothing_else() {
    let rig = chat_model(&[pause_at_w2()]);
    let Terminal { mut launch, keyboard: mut user } = Terminal::start(|it| chat(&rig, it));
    user.response();
    let first = user.ask("w4 w5");
    let [rank] = launch.descendants()[..] else { panic!("there is one rank") };

    user.enter("w2");
    launch.wait_until(|_| rank.status("State").is_some_and(|state| state.starts_with('T')));
    user.until("w");
    user.press(CTRL_C);
    let stopped = user.response();
    assert!(!stopped.contains("cut off"), "{stopped:?}");
    rank.signal(libc::SIGCONT);
    assert!(user.ask("w6").contains("cut off at --max-new-tokens"));
    assert_eq!(launch.descendants(), [rank]);

    // A log line comes above the prompt, and what has been typed stays.
    user.ask("/clear");
    user.press("w4");
    user.until("4");
    rank.signal(libc::SIGKILL);
    user.until("SIGKILL");
    user.until(&format!("{PROMPT}w4"));
    let answer = first.lines().next().unwrap();
    assert!(user.ask(" w5").contains(answer));

    user.press(CTRL_D);
    assert!(launch.finish().status.success() && user.is_cooked());
}

#[test]
fn no_line_is_lost_and_those_typed_during_an_answer_are_one_message() {
    let rig = chat_model(&[pause_at_w2()]);
    let Terminal { mut launch, keyboard: mut user } = Terminal::start(|it| chat(&rig, it));
    user.response();
    let alone = [user.ask("w4"), user.ask("w5"), user.ask("w6")];
    user.ask("/clear");
    // A paste that the terminal does not mark.
    user.press("w4\rw5\rw6\r");
    let answers = alone.each_ref().map(|_| {
        user.until("\x1b[?2004l");
        user.response()
    });
    assert_eq!(answers, alone);

    user.ask("/clear");
    let [rank] = launch.descendants()[..] else { panic!("there is one rank") };
    user.enter("w2");
    // Until the answer has begun, further lines would be a paste that goes on.
    launch.wait_until(|_| rank.status("State").is_some_and(|state| state.starts_with('T')));
    user.press("w5\rw6\tw7\r\rw8\r");
    user.until("w8\r\n");
    rank.signal(libc::SIGCONT);
    for _ in 0..4 {
        user.until("\x1b[?2004l");
    }
    let together = user.response();

    user.ask("/clear");
    user.ask("w2");
    assert_eq!(user.ask("w5 w6 w7 w8"), together);
}

#[test]
fn a_retry_that_gives_no_answer_keeps_the_earlier_one() {
    let rig = chat_model(&[]);
    let Terminal { mut launch, keyboard: mut user } = Terminal::start(|it| chat(&rig, it));
    user.response();
    user.ask("w4");
    let second = user.ask("w5");
    user.ask("/clear");
    user.ask("w4");

    let [rank] = launch.descendants()[..] else { panic!("there is one rank") };
    rank.signal(libc::SIGSTOP);
    launch.wait_until(|_| rank.status("State").is_some_and(|state| state.starts_with('T')));
    user.enter("/retry");
    user.until("Decoding is greedy");
    user.press(CTRL_C);
    assert!(user.response().contains("The earlier answer stays."));
    rank.signal(libc::SIGCONT);
    assert_eq!(user.ask("w5"), second);
}

#[test]
fn a_signal_at_the_prompt_leaves_the_terminal_usable() {
    let rig = chat_model(&[]);
    let Terminal { launch, keyboard: user } = Terminal::start(|it| chat(&rig, it));
    user.response();
    assert!(!user.is_cooked());
    launch.process().signal(libc::SIGTERM);
    assert_eq!(launch.finish().status.code(), Some(143));
    user.until("\x1b[?2004l");
    assert!(user.is_cooked());
}
