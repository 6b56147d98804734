//! Finds out, once for a model, how it writes calls and reasoning, and what its template takes.

use serde_json::Value;

use super::abilities::Abilities;
use super::probe::{self, CITY, ID};
use super::template::{MessageShape, ReasoningField, Template};
use super::thinking::{self, Efforts};
use super::{Message, ReasoningEffort, Role};
use crate::text::prompt::Tokenizer;
use crate::text::reply::format::{
    CALL_FORMATS, CallBody, CallFormat, GEMMA_THINK, GLM_4_5, GLM_4_7, HARMONY_THINK, HERMES,
    MISTRAL_THINK, QWEN_XML, THINK, ThinkTags,
};
use crate::text::reply::{ReplyDelta, ReplyEnd, ReplyParser, ReplySyntax};

const XML_START: &str = "<function=";

#[derive(Debug)]
pub struct ChatFormat {
    pub(super) calls: &'static CallFormat,
    /// `None` if neither the template nor the vocabulary has tags for reasoning.
    pub(super) think: Option<&'static ThinkTags>,
    /// Whether the template knows of reasoning, but has no variable that turns it off.
    pub(super) always_thinks: bool,
    pub(super) efforts: Efforts,
    pub(super) shape: MessageShape,
    pub(super) with_tools: Abilities,
    pub(super) without_tools: Abilities,
}

impl ChatFormat {
    pub(super) fn detect(template: Template, tokenizer: &Tokenizer) -> Self {
        let shape = message_shape(template);
        let template = Template { shape, ..template };
        let is_mentioned = |marker: &str| template.templates.mentions(marker);
        let is_token = |marker: &str| tokenizer.token_to_id(marker).is_some();
        let (question, tools) = (probe::messages(&[Role::User]), [probe::tool()]);
        let prompt = probe::render(template, &question, &tools).unwrap_or_default();
        // Some templates take the arguments as an object, and some as its text.
        let arguments = probe::arguments(CITY);
        let histories = [arguments.clone(), arguments.to_string().into()]
            .map(|it| probe::render(template, &probe::history(ID, &[it], &[]), &tools));
        let shown: Vec<_> = histories.iter().flatten().filter(|it| it.contains(CITY)).collect();
        let written = CALL_FORMATS
            .into_iter()
            .find(|format| shown.iter().any(|history| parses_back(format, history, &prompt)));

        let taught = taught_format(&prompt).filter(|taught| match written {
            Some(written) => written.openers == taught.openers,
            None => shown.is_empty(),
        });
        let has_markers = |format: &&CallFormat| {
            let firsts = [format.openers, format.closers, format.separators];
            let mut markers = firsts.into_iter().filter_map(<[_]>::first);
            !format.is_bare() && markers.all(|marker| is_mentioned(marker) || is_token(marker))
        };
        let calls = written.or(taught).or_else(|| CALL_FORMATS.into_iter().find(has_markers));
        let calls = calls.unwrap_or(&HERMES);

        let without_tools = Abilities::probe(template, &[], calls);
        let with_tools = match written {
            _ if taught.is_some() => Abilities::probe(template, &tools, calls),
            Some(_) if prompt.contains(probe::DESCRIPTION) => {
                Abilities::probe(template, &tools, calls)
            }
            Some(_) => without_tools,
            // Whatever it writes is not what we are going to ask for.
            None => Abilities { writes_calls: false, writes_results: false, ..without_tools },
        };

        let has_channels = calls.body == CallBody::Message;
        let tags: &[&'static ThinkTags] =
            if has_channels { &[&HARMONY_THINK] } else { &[&THINK, &MISTRAL_THINK, &GEMMA_THINK] };
        let efforts = if has_channels { Efforts::FromLow } else { efforts(template, &question) };
        let mentioned =
            tags.iter().copied().find(|tags| is_mentioned(tags.close) || is_mentioned(tags.open));
        let switched = |is_on| template.render(&question, &[], &thinking::switches(is_on)).ok();
        Self {
            calls,
            think: mentioned.or_else(|| tags.iter().copied().find(|tags| is_token(tags.close))),
            always_thinks: mentioned.is_some()
                && switched(true) == switched(false)
                && efforts != Efforts::NoneOrHigh,
            efforts,
            shape,
            with_tools,
            without_tools,
        }
    }
}

fn message_shape(template: Template) -> MessageShape {
    let history = [probe::messages(&[Role::System]), probe::reasoned_history()].concat();
    let render = |shape| Template { shape, ..template }.render(&history, &[probe::tool()], &[]);
    // A template that expects a string prints a list of parts as Python does.
    let prints_parts =
        |prompt: &str| ["'text': ", "'thinking': "].iter().any(|it| prompt.contains(it));
    let joins_text = render(MessageShape::default()).is_ok_and(|prompt| prints_parts(&prompt));
    [ReasoningField::ReasoningContent, ReasoningField::Thinking, ReasoningField::ThinkingPart]
        .map(|reasoning| MessageShape { reasoning, joins_text })
        .into_iter()
        .find(|&shape| {
            render(shape).is_ok_and(|it| it.contains(probe::THOUGHT) && !prints_parts(&it))
        })
        .unwrap_or(MessageShape { joins_text, ..MessageShape::default() })
}

fn efforts(template: Template, question: &[Message]) -> Efforts {
    let takes = |effort| {
        let argument = thinking::effort_argument(effort, &Vec::new());
        template.render(question, &[], argument.as_slice()).is_ok()
    };
    let taken = [ReasoningEffort::None, ReasoningEffort::Medium, ReasoningEffort::High].map(takes);
    if taken == [true, false, true] { Efforts::NoneOrHigh } else { Efforts::Any }
}

/// Which format in `<tool_call>` a prompt asks for. Others use that tag too, so this looks inside.
fn taught_format(prompt: &str) -> Option<&'static CallFormat> {
    let (open, close) = (HERMES.openers[0], HERMES.closers[0]);
    let bodies = prompt.split(open).skip(1).filter_map(|rest| rest.split_once(close));
    // The tags also stand in sentences, with only words between them.
    let examples: Vec<_> = bodies
        .map(|(body, _)| body.trim())
        .filter(|it| it.contains(['<', '{', '[', '(']))
        .collect();
    let is_hermes =
        |it: &&str| it.starts_with('{') && it.contains("name") && it.contains("arguments");
    let mut tagged = [&QWEN_XML, &GLM_4_5, &GLM_4_7].into_iter();
    if let Some(format) = tagged.find(|format| examples.iter().any(|it| has_tags_of(format, it))) {
        return Some(format);
    }
    let is_vague = examples.is_empty() && prompt.contains(open);
    (is_vague || examples.iter().any(is_hermes)).then_some(&HERMES)
}

/// The readers are lenient, so only its own tags tell a format from one that is like it.
fn has_tags_of(format: &CallFormat, text: &str) -> bool {
    match format.body {
        CallBody::KeyValue(tags) => text.contains(tags.key.close),
        _ => text.contains(XML_START) == (format.body == CallBody::Xml),
    }
}

/// Whether the call in `history`, which answers `prompt`, is in this format.
fn parses_back(format: &'static CallFormat, history: &str, prompt: &str) -> bool {
    let reply = match format.is_bare() || format.body == CallBody::Message {
        true => history.strip_prefix(prompt),
        false => {
            let start = history.find(CITY).and_then(|at| history[..at].rfind(format.openers[0]));
            start.map(|start| &history[start..])
        }
    };
    let Some(reply) = reply.filter(|it| has_tags_of(format, it)) else { return false };
    let tools = vec![probe::tool().schema()];
    let mut parser = ReplyParser::new(ReplySyntax { calls: format, tools, ..Default::default() });
    let mut deltas = parser.push(reply);
    parser.finish(ReplyEnd::Eos).into_iter().for_each(|delta| delta.add_to(&mut deltas));
    let [ReplyDelta::ToolCall { name }, ReplyDelta::Arguments(arguments), ..] = &deltas[..] else {
        return false;
    };
    // The template's end of turn is text here, and may have kept the call from closing.
    let is_right = |text: &str| {
        serde_json::from_str::<Value>(text).is_ok_and(|read| read == probe::arguments(CITY))
    };
    name == probe::TOOL && (is_right(arguments) || is_right(&format!("{arguments}}}")))
}
