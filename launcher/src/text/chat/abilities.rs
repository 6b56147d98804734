//! Which conversations a template takes as they are. `repair` rewrites the others.

use serde_json::Value;

use super::Role::{Assistant, System, User};
use super::probe::{self, CITY, ID, OTHER_CITY, REMARK};
use super::template::Template;
use super::{Message, Part, Role, Tool};
use crate::text::reply::format::CallFormat;

/// Each is false if the template would raise, or silently leave something out. The default is what
/// any template takes: a user and an assistant in turn.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Abilities {
    pub lists_tools: bool,
    /// Whether it shows what a tool's schema has behind `$ref` and `anyOf`.
    pub shows_any_schema: bool,
    /// Whether it shows the options of a `oneOf`.
    pub shows_choices: bool,
    pub writes_calls: bool,
    pub text_beside_calls: TextBesideCalls,
    /// Whether it takes a call's arguments only as JSON text, and not as an object.
    pub needs_arguments_as_text: bool,
    pub takes_parallel_calls: bool,
    pub takes_broken_arguments: bool,
    pub takes_any_id: bool,
    pub writes_results: bool,
    pub takes_result_without_call: bool,
    pub takes_user_after_result: bool,
    pub takes_system: bool,
    /// Mistral's earlier templates show the system prompt only if the user spoke last.
    pub takes_system_in_any_turn: bool,
    pub takes_late_system: bool,
    /// Whether it takes a late system message if there is no other.
    pub takes_one_late_system: bool,
    pub takes_repeated_roles: bool,
    pub takes_assistant_first: bool,
    pub takes_empty_assistant: bool,
    pub takes_no_user: bool,
}

/// Where the text of a message with calls must go.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum TextBesideCalls {
    #[default]
    Stays,
    OwnMessage,
    Reasoning,
}

impl TextBesideCalls {
    /// Gemma's templates put the text after the calls' results and end the turn there, and
    /// gpt-oss's refuses it beside reasoning.
    fn probe(render: impl Fn(&[Message]) -> Option<String>, format: &CallFormat) -> Self {
        let mut history = probe::reasoned_history();
        let is_shown = render(&history).is_some_and(|it| it.contains(probe::THOUGHT));
        history[1].content = vec![Part::Text(REMARK.into())];
        match render(&history) {
            Some(prompt) if prompt.find(REMARK) > prompt.find(CITY) => {}
            None if is_shown => {}
            _ => return Self::Stays,
        }
        history[1].content.clear();
        let reasoning = history[1].reasoning.take();
        history.insert(1, Message { reasoning, ..Message::text(Assistant, REMARK) });
        let joined = [REMARK, format.openers[0]].concat();
        match render(&history) {
            Some(prompt) if prompt.contains(&joined) => Self::OwnMessage,
            _ if is_shown => Self::Reasoning,
            _ => Self::Stays,
        }
    }
}

impl Abilities {
    /// `tools` is empty, or has the tool of `probe`: a model may have a template for each case.
    pub fn probe(template: Template, tools: &[Tool], format: &CallFormat) -> Self {
        let render = |messages: &[Message]| probe::render(template, messages, tools);
        let takes = |roles: &[Role]| render(&probe::messages(roles)).is_some();
        let shows = |id, arguments: &[Value], rest: &[Role], word: &str| {
            render(&probe::history(id, arguments, rest)).is_some_and(|it| it.contains(word))
        };
        let as_text = |city| Value::from(probe::arguments(city).to_string());
        let takes_objects = shows(ID, &[probe::arguments(CITY)], &[], CITY);
        let needs_arguments_as_text = !takes_objects && shows(ID, &[as_text(CITY)], &[], CITY);
        let calls = [CITY, OTHER_CITY].map(|city| {
            if needs_arguments_as_text { as_text(city) } else { probe::arguments(city) }
        });
        let writes_calls = takes_objects || needs_arguments_as_text;
        let lists_tools = !tools.is_empty();

        let mut greeted = probe::messages(&[Assistant, User]);
        let greeting = render(&greeted);
        // Llama's template takes the first message for the user's, whoever wrote it.
        greeted[0].role = User;
        let mut silent = probe::messages(&[User, Assistant, User]);
        silent[1].content.clear();
        let shows_city = |tool| {
            probe::render(template, &silent[..1], &[tool]).is_some_and(|it| it.contains(CITY))
        };
        Self {
            lists_tools,
            shows_any_schema: shows_city(probe::tool_with_reference()),
            shows_choices: shows_city(probe::tool_with_choice()),
            writes_calls,
            text_beside_calls: match writes_calls {
                true => TextBesideCalls::probe(render, format),
                false => TextBesideCalls::Stays,
            },
            needs_arguments_as_text,
            takes_parallel_calls: !writes_calls || shows(ID, &calls, &[], OTHER_CITY),
            takes_broken_arguments: !writes_calls || shows(ID, &[CITY.into()], &[], CITY),
            takes_any_id: !writes_calls || shows("call_of_another_length", &calls[..1], &[], CITY),
            // A template that knows nothing of tools may print any role, which its model never saw.
            writes_results: (lists_tools || writes_calls)
                && shows(ID, &calls[..1], &[Role::Tool], ""),
            takes_result_without_call: takes(&[User, Assistant, Role::Tool]),
            takes_user_after_result: shows(ID, &calls[..1], &[Role::Tool, User], ""),
            takes_system: takes(&[System, User]),
            takes_system_in_any_turn: takes(&[System, User, Assistant]),
            takes_late_system: takes(&[System, User, Assistant, System, User]),
            takes_one_late_system: takes(&[User, Assistant, System, User]),
            takes_repeated_roles: takes(&[User, User, Assistant, Assistant, User]),
            takes_assistant_first: greeting.is_some() && greeting != render(&greeted),
            takes_empty_assistant: render(&silent).is_some(),
            takes_no_user: takes(&[System]),
        }
    }
}
