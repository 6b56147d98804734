//! What a message's header says.

use crate::text::reply::format::harmony::{CHANNEL, CONSTRAIN, FUNCTIONS, MESSAGE, START};

const ROLE: &str = "assistant";
const RECIPIENT: &str = "to=";
/// Enough for the longest name that a grammar allows.
const MAX_BYTES: usize = 400;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum MessageKind {
    Reasoning,
    /// The final answer, or words for the user before a call.
    Content,
    /// With the tool's name.
    Call(String),
}

/// Whether more text could make this a header.
pub(super) fn may_begin(text: &str) -> bool {
    let words = text.trim_start();
    let starts = [START, CHANNEL, MESSAGE, RECIPIENT];
    (RECIPIENT.starts_with(words) || starts.iter().any(|start| words.starts_with(start)))
        && !words.contains('\n')
        && text.len() <= MAX_BYTES
}

/// Reads what comes before `<|message|>`. The recipient may be before the channel or after it, and
/// models repeat both, so the last of each counts.
pub(super) fn parse(header: &str) -> Option<MessageKind> {
    let spaced = [START, CHANNEL, CONSTRAIN]
        .iter()
        .fold(header.to_owned(), |text, marker| text.replace(marker, &format!(" {marker}")));
    let words = || spaced.split_whitespace().rev();
    let mut recipients = words().filter_map(|word| word.strip_prefix(RECIPIENT));
    if let Some(recipient) = recipients.find(|&it| it != ROLE) {
        let name = recipient.strip_prefix(FUNCTIONS).unwrap_or(recipient);
        return (!name.is_empty()).then(|| MessageKind::Call(name.into()));
    }
    match words().find_map(|word| word.strip_prefix(CHANNEL)) {
        Some("analysis") => Some(MessageKind::Reasoning),
        Some("commentary" | "final") => Some(MessageKind::Content),
        Some(_) => None,
        None => is_empty(header).then_some(MessageKind::Content),
    }
}

/// Whether it says no more than whose message it is.
pub(super) fn is_empty(header: &str) -> bool {
    header.trim().is_empty() || header.trim().strip_prefix(START) == Some(ROLE)
}
