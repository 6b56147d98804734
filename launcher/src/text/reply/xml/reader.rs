//! Finds where a call ends. Closing tags may be part of a value, so what follows them decides.

use std::mem::{replace, take};

use super::parameters::{self, TagSpan};
use super::preview::Preview;
use crate::text::reply::lexer::{Lexeme, Tag, name_in};
use crate::text::reply::tool_call::{ParseOutcome, ParsedCall, PartialCall};
use crate::text::reply::{ReplyEnd, ReplySyntax};

/// Closing tags in their order, with only whitespace between them.
#[derive(Clone, Copy, Debug, Default)]
struct ClosingTags {
    parameter: bool,
    function: bool,
    call: bool,
    /// The offsets at which the parameters end, and the last of these tags.
    parameters_end: usize,
    end: usize,
    /// Whether one of the tags starts a line, and so is not part of a sentence.
    starts_line: bool,
}

impl ClosingTags {
    fn count(self) -> usize {
        [self.parameter, self.function, self.call].into_iter().filter(|&it| it).count()
    }

    fn is_complete(self) -> bool {
        self.count() == 3
    }

    fn may_continue_with(self, tag: Tag) -> bool {
        match tag {
            _ if self.is_complete() => true,
            Tag::ParameterEnd => !self.function && !self.call,
            Tag::FunctionEnd => !self.call,
            _ => true,
        }
    }
}

/// Scans the text after `<function=NAME>`.
#[derive(Clone, Debug, Default)]
pub(in crate::text::reply) struct XmlReader {
    name: String,
    is_wrapped: bool,
    /// Whether the call began in the middle of a line, without `<tool_call>`.
    may_be_prose: bool,
    /// The tags from the first parameter on.
    tags: Vec<TagSpan>,
    /// Whether there was a line break since the last tag or word.
    has_line_break: bool,
    /// `None` after a word.
    last_tag: Option<Tag>,
    /// The closing tags that the text so far ends with.
    closing: Option<ClosingTags>,
    /// Earlier closing tags, which end the call unless later ones do.
    likely_end: Option<ClosingTags>,
    /// Earlier closing tags, which end the call only if a function follows this `<tool_call>`.
    end_before_call_tag: Option<ClosingTags>,
    /// How many functions are open inside a value.
    nested_depth: usize,
    /// Whether a value has opened a call, to which closing tags may belong.
    has_nested_call: bool,
    preview: Preview,
}

impl XmlReader {
    pub fn new(name: &str, is_wrapped: bool, starts_line: bool) -> Self {
        let may_be_prose = !is_wrapped && !starts_line;
        Self { name: name.into(), is_wrapped, may_be_prose, ..Self::default() }
    }

    pub fn is_in_value(&self) -> bool {
        !self.tags.is_empty() && self.closing.is_none() && self.likely_end.is_none()
    }

    /// A call without `<tool_call>` may yet turn out to be an example, so it waits for its end.
    pub fn partial_call(&self) -> Option<PartialCall<'_>> {
        let arguments = self.preview.arguments();
        (self.is_wrapped && !arguments.is_empty())
            .then_some(PartialCall { name: &self.name, arguments })
    }

    /// `text` is everything read so far. It ends with `lexeme`, which begins at `start`.
    pub fn read(
        &mut self,
        lexeme: &Lexeme,
        text: &str,
        start: usize,
        syntax: &ReplySyntax,
    ) -> Option<ParseOutcome> {
        if lexeme.is_space() {
            self.has_line_break |= text.ends_with('\n');
            return None;
        }
        let outcome = self.read_word(lexeme, text, start, syntax);
        if outcome.is_none() && !self.tags.is_empty() {
            self.preview.advance(text, &self.tags, || syntax.parameters(&self.name));
        }
        outcome
    }

    fn read_word(
        &mut self,
        lexeme: &Lexeme,
        text: &str,
        start: usize,
        syntax: &ReplySyntax,
    ) -> Option<ParseOutcome> {
        let is_known_tool = || syntax.tool(name_in(&text[start..])).is_some();
        let tag = lexeme.tag().filter(|tag| match tag {
            Tag::Think | Tag::ThinkEnd => false,
            // After a value's words, only a tool's name outside prose may begin a call.
            Tag::Function if self.last_tag.is_none() && !self.tags.is_empty() => {
                is_known_tool() && (self.has_line_break || self.is_inline(text))
            }
            _ => true,
        });
        let (last_tag, starts_line) =
            (replace(&mut self.last_tag, tag), take(&mut self.has_line_break));
        let follows_tag = last_tag.is_some();
        let tag_span =
            tag.map(|tag| TagSpan { tag, span: start..text.len(), starts_line, follows_tag });
        if self.tags.is_empty() {
            return self.read_before_parameters(tag_span, text, start);
        }
        if last_tag == Some(Tag::Function) && matches!(tag, Some(Tag::Parameter | Tag::FunctionEnd))
        {
            if let Some(end) = self.likely_end {
                return Some(self.outcome(self.before_prose(end), text, syntax));
            }
            self.nested_depth += 1;
        }
        let end_before_call_tag = self.end_before_call_tag.take();
        let Some(tag_span) = tag_span else {
            self.end_closing_run(text);
            return None;
        };
        let end = match tag_span.tag {
            Tag::ToolCall | Tag::Function | Tag::Parameter => {
                // Without `</parameter>`, a value may only be describing these tags.
                let is_sure = |end: &ClosingTags| {
                    end.parameter || (tag_span.tag == Tag::Function && is_known_tool())
                };
                self.read_opening_tag(&tag_span, end_before_call_tag, text).filter(is_sure)
            }
            _ => {
                self.read_closing_tag(&tag_span, text);
                None
            }
        };
        self.tags.push(tag_span);
        end.map(|end| self.outcome(end, text, syntax))
    }

    pub fn finish(&mut self, text: &str, reason: ReplyEnd, syntax: &ReplySyntax) -> ParseOutcome {
        let is_enough = |closing: &ClosingTags| match reason {
            ReplyEnd::Eos => closing.function || closing.call,
            ReplyEnd::StopString => closing.count() >= 2,
            ReplyEnd::Length => closing.count() >= 2 && closing.call,
        };
        let last = self.closing.filter(|&it| is_enough(&it) && self.overrides_likely_end(it));
        // If the reply was cut off, the real end might still have come.
        let earlier = self.likely_end.filter(|it| reason == ReplyEnd::Eos || it.is_complete());
        match last {
            Some(end) if end.starts_line || end.count() >= 2 => self.outcome(end, text, syntax),
            _ => earlier.map_or(ParseOutcome::text(text.len()), |end| {
                self.outcome(self.before_prose(end), text, syntax)
            }),
        }
    }

    fn read_before_parameters(
        &mut self,
        tag_span: Option<TagSpan>,
        text: &str,
        start: usize,
    ) -> Option<ParseOutcome> {
        let Some(tag_span) = tag_span else { return Some(ParseOutcome::text(start)) };
        match (tag_span.tag, self.closing.is_some()) {
            (Tag::Parameter, false) if tag_span.starts_line || !self.may_be_prose => {
                self.tags.push(tag_span);
            }
            (Tag::Function, false) if name_in(&text[start..]) == self.name => {}
            (Tag::ParameterEnd | Tag::FunctionEnd, _) => {
                let (parameter, function, end) =
                    (true, tag_span.tag == Tag::FunctionEnd, text.len());
                self.closing =
                    Some(ClosingTags { parameter, function, end, ..ClosingTags::default() });
            }
            (Tag::ToolCallEnd, _) | (Tag::ToolCall | Tag::Function, true) => {
                let call = ParsedCall { name: self.name.clone(), arguments: "{}".into() };
                return Some(ParseOutcome { call: Some(call), length: start });
            }
            _ => return Some(ParseOutcome::text(start)),
        }
        None
    }

    fn read_closing_tag(&mut self, tag_span: &TagSpan, text: &str) {
        if self.nested_depth > 0 {
            self.nested_depth -= usize::from(tag_span.tag == Tag::FunctionEnd);
            return;
        }
        if self.closing.is_some_and(|closing| !closing.may_continue_with(tag_span.tag)) {
            self.end_closing_run(text);
        }
        if self.closing.is_none() && self.has_nested_call && tag_span.tag != Tag::ParameterEnd {
            return;
        }
        let fresh = ClosingTags { parameters_end: tag_span.span.start, ..ClosingTags::default() };
        let closing = self.closing.get_or_insert(fresh);
        match tag_span.tag {
            _ if closing.is_complete() => {}
            Tag::ParameterEnd => {
                (closing.parameter, closing.parameters_end) = (true, tag_span.span.end)
            }
            Tag::FunctionEnd => closing.function = true,
            _ => closing.call = true,
        }
        closing.starts_line |= tag_span.starts_line;
        closing.end = tag_span.span.end;
    }

    /// Returns the call's end, if the tag shows that the next call has begun.
    fn read_opening_tag(
        &mut self,
        tag_span: &TagSpan,
        end_before_call_tag: Option<ClosingTags>,
        text: &str,
    ) -> Option<ClosingTags> {
        if let Some(closing) = &mut self.closing {
            closing.starts_line |= tag_span.starts_line && closing.count() >= 2;
        }
        let adjacent = self.closing.or(end_before_call_tag);
        let is_outside_prose = tag_span.starts_line || self.is_inline(text);
        self.end_closing_run(text);
        let likely = self.likely_end.and_then(|end| match adjacent {
            Some(closing) if closing.end == end.end => Some(end),
            _ => is_outside_prose.then(|| self.before_prose(end)),
        });
        let lone = adjacent.filter(|it| it.starts_line && it.count() == 1);
        let end = match tag_span.tag {
            Tag::Function => likely.or(lone),
            Tag::ToolCall => likely.filter(|end| end.function),
            // After a lone `</parameter>`, the earlier tags were part of a value.
            _ => likely.filter(|end| end.is_complete() && lone.is_none()),
        };
        self.end_before_call_tag = lone.filter(|_| tag_span.tag == Tag::ToolCall);
        self.has_nested_call |= tag_span.tag != Tag::Parameter;
        end
    }

    /// Ends the run of closing tags, since something else has followed it.
    fn end_closing_run(&mut self, text: &str) {
        let is_likely =
            |it: &ClosingTags| it.count() >= 2 && (it.starts_line || self.is_inline(text));
        let closing = self.closing.filter(|it| is_likely(it) && self.overrides_likely_end(*it));
        (self.closing, self.likely_end) = (None, closing.or(self.likely_end));
    }

    fn overrides_likely_end(&self, later: ClosingTags) -> bool {
        match self.likely_end {
            Some(earlier) if earlier.is_complete() => later.is_complete() && later.starts_line,
            Some(_) => later.count() >= 2,
            None => true,
        }
    }

    /// A function that has no `<tool_call>` or `</tool_call>`, and is followed by words, is only an
    /// example.
    fn before_prose(&self, end: ClosingTags) -> ClosingTags {
        ClosingTags { function: end.function && (self.is_wrapped || end.call), ..end }
    }

    /// The template puts a value on lines of its own, but a model may write all in one line.
    fn is_inline(&self, text: &str) -> bool {
        self.tags.first().is_some_and(|first| !first.ends_line(text))
    }

    fn outcome(&self, end: ClosingTags, text: &str, syntax: &ReplySyntax) -> ParseOutcome {
        let schema = syntax.parameters(&self.name);
        let count = self.tags.partition_point(|tag_span| tag_span.span.end <= end.parameters_end);
        // Without either closing tag, more parameters may have been intended.
        let arguments = (end.function || end.call)
            .then(|| parameters::parse(&text[..end.parameters_end], &self.tags[..count], schema))
            .flatten();
        let call = arguments.map(|arguments| ParsedCall { name: self.name.clone(), arguments });
        ParseOutcome { call, length: end.end }
    }
}
