//! Rewrites a conversation into one that its template takes.
//!
//! What a template takes is left alone, unless it would mislead the model. A repair depends on the
//! template and on the messages next to the fault, so that a conversation's prompt still starts with
//! its earlier prompts.

mod calls;
mod channels;
mod roles;
mod schemas;

use super::abilities::Abilities;
use super::{Message, Part};
use crate::text::reply::format::{CallFormat, Delimiters};

pub(super) use roles::with_one_system_prompt;
pub(super) use schemas::with_plain_schemas;

/// `instructions` are added to the system prompt.
pub(super) fn repair(
    mut messages: Vec<Message>,
    instructions: &[String],
    abilities: &Abilities,
    format: &CallFormat,
) -> Vec<Message> {
    roles::add_instructions(&mut messages, instructions);
    let messages = roles::place_late_system_messages(messages, abilities);
    let messages = calls::repair(messages, abilities, format);
    let mut messages = roles::alternate(messages, abilities);
    roles::place_system_prompt(&mut messages, abilities);
    messages
}

/// Adds `parts` to `content`, with `gap` between two texts.
fn append(content: &mut Vec<Part>, gap: &str, parts: impl IntoIterator<Item = Part>) {
    let mut parts = parts.into_iter();
    match (content.last_mut(), parts.next()) {
        (Some(Part::Text(text)), Some(Part::Text(more))) => {
            let gap = if text.is_empty() || more.is_empty() { "" } else { gap };
            text.extend([gap, &more]);
        }
        (_, first) => content.extend(first),
    }
    content.extend(parts);
}

fn wrapped(Delimiters { open, close }: Delimiters, parts: Vec<Part>) -> Vec<Part> {
    let mut content = vec![Part::Text(open.into())];
    append(&mut content, "", parts);
    append(&mut content, "", [Part::Text(close.into())]);
    content
}
