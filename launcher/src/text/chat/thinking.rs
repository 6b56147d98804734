//! Turns reasoning on or off, and writes the start of a reply that the prompt holds.

use super::detect::ChatFormat;
use super::{Message, Part, ReasoningEffort, Role};
use crate::text::prompt::{Entries, Json};
use crate::text::reply::ReplyStart;
use crate::text::reply::format::THINK;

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

/// The efforts that a model knows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Efforts {
    Any,
    /// gpt-oss's template prints any word, but its model knows none below `low`.
    FromLow,
    /// The effort is the template's switch, and it refuses the others.
    NoneOrHigh,
}

impl Efforts {
    pub fn nearest(self, effort: ReasoningEffort) -> ReasoningEffort {
        use ReasoningEffort::{High, Low, Medium, Minimal, None};
        match (self, effort) {
            (Self::FromLow, None | Minimal) => Low,
            (Self::NoneOrHigh, Minimal | Low | Medium) => High,
            _ => effort,
        }
    }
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
        if let Some(rest) = text.trim_start().strip_prefix(tags.opening().trim_end()) {
            let (reasoning, answer) = match rest.split_once(tags.close) {
                Some((reasoning, rest)) => {
                    let header = [tags.around_close[1], tags.answer].concat();
                    let answer = rest.strip_prefix(&header).unwrap_or(rest);
                    (reasoning.trim(), Some(answer.trim_start().into()))
                }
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
    let tags = format.think.unwrap_or(&THINK);
    let (reasoning, answer) = prefill.map_or((None, None), |it| (it.reasoning, it.answer));
    let mut is_open = tags.is_opened_by(prompt);
    // An empty thought is the only way to stop a model that always thinks.
    let skips = thinks == Some(false) && (is_open || (format.always_thinks && answer.is_none()));
    if !is_open && (reasoning.is_some() || (skips && !tags.is_closed_by(prompt))) {
        *prompt += &tags.opening();
        is_open = true;
    }
    prompt.extend(reasoning.as_deref());
    if is_open && (answer.is_some() || skips) {
        *prompt += &tags.closing();
        is_open = false;
    }
    let answer = answer.filter(|answer| !answer.is_empty());
    prompt.extend(answer.iter().flat_map(|answer| [tags.answer, answer]));
    match reasoning {
        _ if answer.is_some() => ReplyStart::MidAnswer,
        _ if !is_open => ReplyStart::Fresh,
        Some(reasoning) if !reasoning.is_empty() => ReplyStart::MidReasoning,
        _ => ReplyStart::Reasoning,
    }
}
