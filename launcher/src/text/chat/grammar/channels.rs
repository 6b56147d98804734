//! The rules of a reply in the harmony format: a message of reasoning, and then messages of text,
//! one of JSON, or a call. A call ends the turn.

use super::lark::Lark;
use super::reply::ReplyShape;
use crate::text::reply::ReplyStart;
use crate::text::reply::format::HARMONY_THINK;
use crate::text::reply::format::harmony::{CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE};

/// All but `call`.
pub(super) fn rules(
    shape: &ReplyShape,
    has_calls: bool,
    start: ReplyStart,
    lark: &Lark,
) -> Vec<String> {
    let literal = |parts: &[&str]| lark.literal(&parts.concat());
    let next = literal(&[HARMONY_THINK.around_close[1]]);
    let mut answers = Vec::from_iter(has_calls.then(|| "call".to_owned()));
    let final_json = |json| format!("{} json_header {json}", literal(&[CHANNEL, "final"]));
    answers.extend(shape.json.map(final_json));
    for channel in ["final", "commentary"].into_iter().filter(|_| shape.allows_text) {
        answers.push(format!("{} text", literal(&[CHANNEL, channel, MESSAGE])));
    }
    let start = match start {
        ReplyStart::Reasoning | ReplyStart::MidReasoning => "whole_message answer".into(),
        ReplyStart::MidAnswer if shape.allows_text => "text".into(),
        ReplyStart::MidAnswer => format!("{} {next} answer", literal(&[END])),
        ReplyStart::Fresh if !shape.may_think => "answer".into(),
        ReplyStart::Fresh => {
            format!("({} whole_message)? answer", literal(&[&HARMONY_THINK.opening()]))
        }
    };
    let types = [&[" json"][..], &[" ", CONSTRAIN, "json"], &[CONSTRAIN, "json"]].map(literal);
    vec![
        format!("start: {start}"),
        format!("answer: {}", answers.join(" | ")),
        "text: FREE_TEXT? | whole_message answer".into(),
        format!("whole_message: ended_text {next}"),
        lark.text_until("ended_text", END),
        format!("json_header: ({})? {}", types.join(" | "), literal(&[MESSAGE])),
    ]
}

/// The template puts the recipient before the channel, and the models mostly after it.
pub(super) fn call_header(name: &str, lark: &Lark) -> String {
    let (channel, recipient) = (format!("{CHANNEL}commentary"), format!(" to={FUNCTIONS}{name}"));
    let [first, second] =
        [[&channel[..], &recipient], [&recipient, &channel]].map(|it| lark.literal(&it.concat()));
    format!("({first} | {second}) json_header")
}
