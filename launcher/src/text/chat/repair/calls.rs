//! Repairs of the calls and results in a history.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use serde_json::json;

use super::{append, channels, wrapped};
use crate::text::chat::abilities::{Abilities, TextBesideCalls};
use crate::text::chat::{Message, Part, Role, ToolCall, tool_text};
use crate::text::reply::format::{CallBody, CallFormat};

/// What Mistral's templates demand.
const ID_LENGTH: usize = 9;

pub(super) fn repair(
    mut messages: Vec<Message>,
    abilities: &Abilities,
    format: &CallFormat,
) -> Vec<Message> {
    messages.iter_mut().for_each(|message| drop_text_of_broken_calls(message, format));
    if format.body == CallBody::Message {
        messages.iter_mut().for_each(channels::remove_headers);
    }
    sort_results(&mut messages);
    if abilities.writes_calls {
        repair_arguments(&mut messages, abilities);
        if !abilities.takes_any_id {
            number_ids(&mut messages);
        }
        if !abilities.takes_parallel_calls {
            messages = one_call_a_turn(messages);
        }
        messages = move_text_from_calls(messages, abilities.text_beside_calls);
    } else {
        for message in messages.iter_mut().filter(|message| !message.calls.is_empty()) {
            let text = tool_text::calls(format, &message.calls);
            append(&mut message.content, "\n", [Part::Text(text)]);
            // A template that writes results may look their calls up.
            message.calls.retain(|_| abilities.writes_results);
        }
    }
    write_results(messages, abilities, format)
}

/// A stream gives a broken call both as a call and as text, and clients send both back. The call
/// stays, since a result answers it and some templates show no text beside calls.
fn drop_text_of_broken_calls(message: &mut Message, format: &CallFormat) {
    let Some(broken) = message.calls.iter().find(|call| call.arguments.is_string()) else { return };
    for part in &mut message.content {
        let Part::Text(text) = part else { continue };
        let bare = (format.is_bare() && text.trim_start().starts_with('{')).then_some(0);
        let marked = format.openers.iter().filter_map(|opener| text.find(opener));
        let Some(start) = marked.chain(bare).min() else { continue };
        let (before, rest) = text.split_at(start);
        if rest.contains(&broken.name) {
            let last_call = format.openers.iter().filter_map(|opener| rest.rfind(opener)).max();
            let last_call = &rest[last_call.unwrap_or(0)..];
            let ends = format.closers.iter().filter_map(|closer| last_call.rsplit_once(closer));
            let after = ends.map(|(_, after)| after).min_by_key(|after| after.len());
            *text = [before.trim_end(), after.unwrap_or_default()].concat().trim().into();
        }
    }
}

/// Most templates show no ids, so only its place says which call a result answers.
fn sort_results(messages: &mut [Message]) {
    for run in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let Some((caller, results)) = run.split_first_mut() else { continue };
        let places = places(&caller.calls);
        if results.iter().all(|result| places.contains_key(&result.call_id)) {
            results.sort_by_cached_key(|result| places[&result.call_id]);
        }
    }
}

/// The index of the call with each id. It is empty if ids are repeated, since they then say nothing.
fn places(calls: &[ToolCall]) -> HashMap<Option<String>, usize> {
    let places: HashMap<_, _> = calls.iter().map(|call| call.id.clone()).zip(0..).collect();
    if places.len() == calls.len() { places } else { HashMap::new() }
}

fn repair_arguments(messages: &mut [Message], abilities: &Abilities) {
    for call in messages.iter_mut().flat_map(|message| &mut message.calls) {
        if abilities.needs_arguments_as_text {
            call.arguments = tool_text::unquoted(&call.arguments).into();
        } else if !call.arguments.is_object() && !abilities.takes_broken_arguments {
            call.arguments = json!({"invalid_arguments": tool_text::unquoted(&call.arguments)});
        }
    }
}

/// Numbers the calls in their order, so that the prompt stays the same even if their ids change.
fn number_ids(messages: &mut [Message]) {
    let fits = |id: &Option<String>| id.as_ref().is_some_and(|id| id.chars().count() == ID_LENGTH);
    let mut numbers = (1..).map(|number| Some(format!("c{number:08}")));
    // For each of the client's ids, the calls that have no result yet.
    let mut unanswered: HashMap<Option<String>, VecDeque<Option<String>>> = HashMap::new();
    for message in messages {
        if !message.calls.is_empty() {
            unanswered = HashMap::new();
        }
        for call in message.calls.iter_mut().filter(|call| !fits(&call.id)) {
            let id = numbers.next().flatten();
            unanswered
                .entry(std::mem::replace(&mut call.id, id.clone()))
                .or_default()
                .push_back(id);
        }
        if message.role == Role::Tool && !fits(&message.call_id) {
            let id = unanswered.get_mut(&message.call_id).and_then(VecDeque::pop_front);
            message.call_id = id.or_else(|| numbers.next()).flatten();
        }
    }
}

/// Turns parallel calls into a turn for each, followed by its result.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let (mut messages, mut turns) = (messages.into_iter().peekable(), Vec::new());
    while let Some(mut message) = messages.next() {
        if message.calls.len() < 2 {
            turns.push(message);
            continue;
        }
        let calls = take(&mut message.calls);
        let places = places(&calls);
        let mut results = vec![Vec::new(); calls.len()];
        let following = std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool));
        for (index, result) in following.enumerate() {
            // Without an id, the order decides.
            let place = places.get(&result.call_id);
            results[place.map_or(index.min(calls.len() - 1), |&place| place)].push(result);
        }
        let mut first = Some(message);
        for (call, results) in calls.into_iter().zip(results) {
            let turn = first.take().unwrap_or_else(|| Message::new(Role::Assistant, []));
            turns.push(Message { calls: vec![call], ..turn });
            turns.extend(results);
        }
    }
    turns
}

fn move_text_from_calls(messages: Vec<Message>, place: TextBesideCalls) -> Vec<Message> {
    let mut turns = Vec::new();
    for mut message in messages {
        let text = message.content.iter().map(Part::as_text).collect::<Option<String>>();
        if let Some(text) = text.filter(|_| !message.calls.is_empty()) {
            if place != TextBesideCalls::Stays {
                message.content.clear();
            }
            match place {
                _ if text.trim().is_empty() => {}
                TextBesideCalls::Stays => {}
                TextBesideCalls::Reasoning => message.add_reasoning(text),
                TextBesideCalls::OwnMessage => turns.push(Message {
                    reasoning: message.reasoning.take(),
                    ..Message::text(Role::Assistant, text)
                }),
            }
        }
        turns.push(message);
    }
    turns
}

/// Each run of results that the template cannot write becomes one message of the user's.
fn write_results(
    messages: Vec<Message>,
    abilities: &Abilities,
    format: &CallFormat,
) -> Vec<Message> {
    let (mut turns, mut follows_result) = (Vec::<Message>::new(), false);
    for message in messages {
        let has_call = turns.last().is_some_and(|it| it.role == Role::Tool || !it.calls.is_empty());
        let is_taken =
            abilities.writes_results && (has_call || abilities.takes_result_without_call);
        let is_result = message.role == Role::Tool && !is_taken;
        match turns.last_mut() {
            _ if !is_result => turns.push(message),
            Some(last) if follows_result => {
                append(&mut last.content, "\n", wrapped(format.result, message.content));
            }
            _ => turns.push(Message::new(Role::User, wrapped(format.result, message.content))),
        }
        follows_result = is_result;
    }
    turns
}
