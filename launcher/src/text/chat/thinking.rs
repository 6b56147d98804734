//! Turns reasoning on or off, and writes the start of a reply that the prompt holds.

use super::detect::ChatFormat;
use super::{Message, Part, ReasoningEffort, Role};
use crate::text::prompt::{Entries, Json};
use crate::text::reply::ReplyStart;
use crate::text::reply::format::{THINK, ThinkTags};

/// Qwen's name, and DeepSeek's.
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
const EFFORT: &str = "reasoning_effort";

pub(super) fn switches(is_on: bool) -> Entries {
    SWITCHES.map(|name| (name.into(), Json::Bool(is_on))).into()
}

/// Whether to think, unless that is left to the template or to its `explicit` arguments.
pub(super) fn wanted(
    effort: Option<ReasoningEffort>,
    prefill: Option<&Prefill>,
    explicit: &Entries,
) -> Option<bool> {
    let is_set = explicit.iter().any(|(name, _)| SWITCHES.contains(&name.as_str()));
    let by_effort = effort.map(|effort| effort != ReasoningEffort::None);
    prefill.map(|prefill| prefill.reasoning.is_some()).or(by_effort).filter(|_| !is_set)
}

pub(super) fn effort_argument(
    effort: ReasoningEffort,
    explicit: &Entries,
) -> Option<(String, Json)> {
    let name = match effort {
        ReasoningEffort::None => "none",
        ReasoningEffort::Minimal => "minimal",
        ReasoningEffort::Low => "low",
        ReasoningEffort::Medium => "medium",
        ReasoningEffort::High => "high",
    };
    let is_set = explicit.iter().any(|(name, _)| name == EFFORT);
    (!is_set).then(|| (EFFORT.into(), Json::String(name.into())))
}

/// The start of a reply, which the client has written.
pub(super) struct Prefill {
    reasoning: Option<String>,
    /// `None` while the reasoning is still open.
    answer: Option<String>,
}

impl Prefill {
    /// Takes the last message, if it is text of the assistant's. One that makes calls is complete.
    pub fn take(messages: &mut Vec<Message>, format: &ChatFormat) -> Option<Self> {
        let is_text = |part: &Part| matches!(part, Part::Text(_));
        let last = messages.pop_if(|last| {
            last.role == Role::Assistant
                && last.calls.is_empty()
                && last.content.iter().all(is_text)
        })?;
        let text = |part| if let Part::Text(text) = part { text } else { String::new() };
        let text: String = last.content.into_iter().map(text).collect();
        let tags = format.think.unwrap_or(&THINK);
        if let Some(rest) = text.trim_start().strip_prefix(tags.open) {
            let (reasoning, answer) = match rest.split_once(tags.close) {
                Some((reasoning, answer)) => (reasoning.trim(), Some(answer.trim_start().into())),
                None => (rest.trim_start(), None),
            };
            return Some(Self { reasoning: Some(reasoning.into()), answer });
        }
        let reasoning = last.reasoning.filter(|it| !it.is_empty() && format.think.is_some());
        let answer = Some(text).filter(|text| !text.is_empty());
        (reasoning.is_some() || answer.is_some()).then_some(Self { reasoning, answer })
    }
}

/// Completes a rendered prompt, and says where the reply starts.
pub(super) fn start_reply(
    prompt: &mut String,
    format: &ChatFormat,
    thinks: Option<bool>,
    prefill: Option<Prefill>,
) -> ReplyStart {
    let ThinkTags { open, close, gap } = *format.think.unwrap_or(&THINK);
    let (reasoning, answer) = prefill.map_or((None, None), |it| (it.reasoning, it.answer));
    let mut is_open = prompt.trim_end().ends_with(open);
    // An empty thought is the only way to stop a model that always thinks.
    let skips = thinks == Some(false) && (is_open || (format.always_thinks && answer.is_none()));
    if !is_open && (reasoning.is_some() || (skips && !prompt.trim_end().ends_with(close))) {
        prompt.extend([open, gap]);
        is_open = true;
    }
    prompt.extend(reasoning.as_deref());
    if is_open && (answer.is_some() || skips) {
        prompt.extend([gap, close, gap, gap]);
        is_open = false;
    }
    prompt.extend(answer.as_deref());
    match reasoning {
        _ if answer.is_some_and(|answer| !answer.is_empty()) => ReplyStart::MidAnswer,
        _ if !is_open => ReplyStart::Fresh,
        Some(reasoning) if !reasoning.is_empty() => ReplyStart::MidReasoning,
        _ => ReplyStart::Reasoning,
    }
}
