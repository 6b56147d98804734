//! Repairs of system messages, and of the order of roles.

use std::mem::take;

use super::{append, wrapped};
use crate::text::chat::abilities::Abilities;
use crate::text::chat::{Message, Part, Role};
use crate::text::reply::format::Delimiters;

const PARAGRAPH: &str = "\n\n";
/// Sets a system message apart from the message that it has joined.
const SYSTEM_TAGS: Delimiters = Delimiters { open: "<system>\n", close: "\n</system>" };
/// For a template that needs the assistant to have answered a tool's result.
const ACKNOWLEDGEMENT: &str = "OK.";

/// Merges leading system messages. Templates allow only one, and clients often send two. A
/// template that `takes_parts` gets the parts of them all.
pub(in crate::text::chat) fn with_one_system_prompt(
    mut messages: Vec<Message>,
    takes_parts: bool,
) -> Vec<Message> {
    let leading = messages.iter().take_while(|message| message.role == Role::System).count();
    if leading > 1 {
        let mut content = Vec::new();
        for (index, message) in messages.drain(..leading).enumerate() {
            content.extend((index > 0 && !takes_parts).then(|| Part::Text(PARAGRAPH.into())));
            content.extend(message.content);
        }
        messages.insert(0, Message { content, ..Message::new(Role::System, []) });
    }
    messages
}

pub(super) fn add_instructions(messages: &mut Vec<Message>, instructions: &[String]) {
    for text in instructions {
        match messages.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => append(&mut system.content, PARAGRAPH, [Part::Text(text.clone())]),
            None => messages.insert(0, Message::text(Role::System, text)),
        }
    }
}

/// A late system message joins a user's or a tool's message next to it. As a turn of its own it
/// would make Qwen's templates drop the reasoning before it, which is in the prefix cache.
pub(super) fn place_late_system_messages(
    messages: Vec<Message>,
    abilities: &Abilities,
) -> Vec<Message> {
    let count = messages.iter().filter(|message| message.role == Role::System).count();
    if abilities.takes_late_system || (count == 1 && abilities.takes_one_late_system) {
        return messages;
    }
    let (mut placed, mut awaits_user) = (Vec::<Message>::new(), false);
    for message in messages {
        match (placed.last_mut(), message.role) {
            (Some(last), Role::System) if last.role != Role::Assistant => {
                append(&mut last.content, PARAGRAPH, wrapped(SYSTEM_TAGS, message.content));
            }
            (Some(_), Role::System) => {
                placed.push(Message::new(Role::User, wrapped(SYSTEM_TAGS, message.content)));
                awaits_user = true;
            }
            (Some(last), Role::User) if take(&mut awaits_user) => {
                append(&mut last.content, PARAGRAPH, message.content);
            }
            _ => {
                placed.push(message);
                awaits_user = false;
            }
        }
    }
    placed
}

pub(super) fn alternate(messages: Vec<Message>, abilities: &Abilities) -> Vec<Message> {
    let mut turns = Vec::<Message>::new();
    for message in messages {
        let is_empty = message.calls.is_empty()
            && message.content.iter().all(|it| matches!(it, Part::Text(text) if text.is_empty()));
        match (turns.last_mut(), message.role) {
            (_, Role::Assistant) if is_empty && !abilities.takes_empty_assistant => {}
            (Some(last), Role::User | Role::Assistant)
                if last.role == message.role
                    && last.calls.is_empty()
                    && !abilities.takes_repeated_roles =>
            {
                append(&mut last.content, PARAGRAPH, message.content);
                last.reasoning = last.reasoning.take().or(message.reasoning);
                last.calls = message.calls;
            }
            (Some(last), Role::User)
                if last.role == Role::Tool && !abilities.takes_user_after_result =>
            {
                turns.extend([Message::text(Role::Assistant, ACKNOWLEDGEMENT), message]);
            }
            _ => turns.push(message),
        }
    }
    let first = turns.iter().take_while(|message| message.role == Role::System).count();
    let has_user = turns.iter().any(|message| message.role == Role::User);
    let starts_otherwise = turns.get(first).is_some_and(|message| message.role != Role::User);
    if (starts_otherwise && !abilities.takes_assistant_first)
        || (!has_user && !abilities.takes_no_user)
    {
        turns.insert(first, Message::text(Role::User, ""));
    }
    turns
}

/// Puts the system prompt before a user's text, where the template would not show it.
pub(super) fn place_system_prompt(messages: &mut Vec<Message>, abilities: &Abilities) {
    let is_user = |message: &Message| message.role == Role::User;
    let user = match messages.first() {
        Some(first) if first.role != Role::System => None,
        _ if !abilities.takes_system => messages.iter().position(is_user),
        // This is where the template put it while that message was the last.
        _ if !abilities.takes_system_in_any_turn && !messages.last().is_some_and(is_user) => {
            messages.iter().rposition(is_user)
        }
        _ => None,
    };
    if let Some(user) = user {
        let mut content = take(&mut messages[0].content);
        append(&mut content, PARAGRAPH, take(&mut messages[user].content));
        messages[user].content = content;
        messages.remove(0);
    }
}
