//! Finds where a call ends. Closing tags may be part of a value, so what follows them decides.

use std::mem::{replace, take};

use serde_json::Value;

use super::parameters::{self, Mark};
use crate::text::reply::Ending;
use crate::text::reply::lexer::{Lexeme, Tag, name_in};
use crate::text::reply::tool_call::{Call, Verdict, offered};

/// Closing tags in their order, with only whitespace between them.
#[derive(Clone, Copy, Debug, Default)]
struct Closers {
    parameter: bool,
    function: bool,
    call: bool,
    /// Where the parameters end, and where the last of these tags does.
    parameters_end: usize,
    end: usize,
    /// One of them starts a line, so they are not part of a sentence.
    starts_line: bool,
}

impl Closers {
    fn count(self) -> usize {
        [self.parameter, self.function, self.call].into_iter().filter(|&it| it).count()
    }

    fn is_complete(self) -> bool {
        self.count() == 3
    }

    fn may_go_on_with(self, tag: Tag) -> bool {
        match tag {
            _ if self.is_complete() => true,
            Tag::ParameterEnd => !self.function && !self.call,
            Tag::FunctionEnd => !self.call,
            _ => true,
        }
    }
}

/// Follows the text after `<function=NAME>`.
#[derive(Clone, Debug, Default)]
pub(in crate::text::reply) struct XmlReader {
    name: String,
    is_wrapped: bool,
    /// It began in the middle of a line, and without `<tool_call>`.
    may_be_prose: bool,
    /// The tags from the first parameter on.
    marks: Vec<Mark>,
    /// Since the last tag or word.
    has_line_break: bool,
    /// `None` after a word.
    last_tag: Option<Tag>,
    /// Those that the text so far ends with.
    closers: Option<Closers>,
    /// Earlier ones, which end the call unless later ones do.
    likely_end: Option<Closers>,
    /// Earlier ones, which end the call only if a function follows this `<tool_call>`.
    before_call_tag: Option<Closers>,
    /// How many functions are open inside a value.
    quoted_depth: usize,
    /// A value has opened a call, to which closing tags may belong.
    has_quote: bool,
}

impl XmlReader {
    pub fn new(name: &str, is_wrapped: bool, starts_line: bool) -> Self {
        let may_be_prose = !is_wrapped && !starts_line;
        Self { name: name.into(), is_wrapped, may_be_prose, ..Self::default() }
    }

    pub fn is_in_value(&self) -> bool {
        !self.marks.is_empty() && self.closers.is_none() && self.likely_end.is_none()
    }

    /// `text` is all so far, and ends with `lexeme`, which begins at `start`.
    pub fn read(
        &mut self,
        lexeme: &Lexeme,
        text: &str,
        start: usize,
        tools: &[Value],
    ) -> Option<Verdict> {
        if lexeme.is_space() {
            self.has_line_break |= text.ends_with('\n');
            return None;
        }
        let is_offered = || offered(tools, name_in(&text[start..])).is_some();
        let tag = lexeme.tag().filter(|tag| match tag {
            Tag::Think | Tag::ThinkEnd => false,
            // After a value's words, only a tool's name outside prose may begin a call.
            Tag::Function if self.last_tag.is_none() && !self.marks.is_empty() => {
                is_offered() && (self.has_line_break || self.is_inline(text))
            }
            _ => true,
        });
        let (last_tag, starts_line) =
            (replace(&mut self.last_tag, tag), take(&mut self.has_line_break));
        let follows_tag = last_tag.is_some();
        let mark = tag.map(|tag| Mark { tag, span: start..text.len(), starts_line, follows_tag });
        if self.marks.is_empty() {
            return self.read_before_parameters(mark, text, start);
        }
        if last_tag == Some(Tag::Function) && matches!(tag, Some(Tag::Parameter | Tag::FunctionEnd))
        {
            if let Some(end) = self.likely_end {
                return Some(self.verdict(self.before_prose(end), text, tools));
            }
            self.quoted_depth += 1;
        }
        let before_call_tag = self.before_call_tag.take();
        let Some(mark) = mark else {
            self.leave_closers(text);
            return None;
        };
        let end = match mark.tag {
            Tag::Call | Tag::Function | Tag::Parameter => {
                // Without `</parameter>`, a value may only be telling of these tags.
                let is_sure =
                    |end: &Closers| end.parameter || (mark.tag == Tag::Function && is_offered());
                self.read_opener(&mark, before_call_tag, text).filter(is_sure)
            }
            _ => {
                self.read_closer(&mark, text);
                None
            }
        };
        self.marks.push(mark);
        end.map(|end| self.verdict(end, text, tools))
    }

    pub fn finish(&mut self, text: &str, ending: Ending, tools: &[Value]) -> Verdict {
        let is_enough = |closers: &Closers| match ending {
            Ending::EndToken => closers.function || closers.call,
            Ending::StopString => closers.count() >= 2,
            Ending::Length => closers.count() >= 2 && closers.call,
        };
        let last = self.closers.filter(|&it| is_enough(&it) && self.outranks_likely_end(it));
        // After a cut, the real end may have been still to come.
        let earlier = self.likely_end.filter(|it| ending == Ending::EndToken || it.is_complete());
        match last {
            Some(end) if end.starts_line || end.count() >= 2 => self.verdict(end, text, tools),
            _ => earlier.map_or(Verdict::text(text.len()), |end| {
                self.verdict(self.before_prose(end), text, tools)
            }),
        }
    }

    fn read_before_parameters(
        &mut self,
        mark: Option<Mark>,
        text: &str,
        start: usize,
    ) -> Option<Verdict> {
        let Some(mark) = mark else { return Some(Verdict::text(start)) };
        match (mark.tag, self.closers.is_some()) {
            (Tag::Parameter, false) if mark.starts_line || !self.may_be_prose => {
                self.marks.push(mark);
            }
            (Tag::Function, false) if name_in(&text[start..]) == self.name => {}
            (Tag::ParameterEnd | Tag::FunctionEnd, _) => {
                let (parameter, function, end) = (true, mark.tag == Tag::FunctionEnd, text.len());
                self.closers = Some(Closers { parameter, function, end, ..Closers::default() });
            }
            (Tag::CallEnd, _) | (Tag::Call | Tag::Function, true) => {
                let call = Call { name: self.name.clone(), arguments: "{}".into() };
                return Some(Verdict { call: Some(call), length: start });
            }
            _ => return Some(Verdict::text(start)),
        }
        None
    }

    fn read_closer(&mut self, mark: &Mark, text: &str) {
        if self.quoted_depth > 0 {
            self.quoted_depth -= usize::from(mark.tag == Tag::FunctionEnd);
            return;
        }
        if self.closers.is_some_and(|closers| !closers.may_go_on_with(mark.tag)) {
            self.leave_closers(text);
        }
        if self.closers.is_none() && self.has_quote && mark.tag != Tag::ParameterEnd {
            return;
        }
        let fresh = Closers { parameters_end: mark.span.start, ..Closers::default() };
        let closers = self.closers.get_or_insert(fresh);
        match mark.tag {
            _ if closers.is_complete() => {}
            Tag::ParameterEnd => {
                (closers.parameter, closers.parameters_end) = (true, mark.span.end)
            }
            Tag::FunctionEnd => closers.function = true,
            _ => closers.call = true,
        }
        closers.starts_line |= mark.starts_line;
        closers.end = mark.span.end;
    }

    /// Returns the call's end, if the tag shows that the next call has begun.
    fn read_opener(
        &mut self,
        mark: &Mark,
        before_call_tag: Option<Closers>,
        text: &str,
    ) -> Option<Closers> {
        if let Some(closers) = &mut self.closers {
            closers.starts_line |= mark.starts_line && closers.count() >= 2;
        }
        let adjacent = self.closers.or(before_call_tag);
        let is_outside_prose = mark.starts_line || self.is_inline(text);
        self.leave_closers(text);
        let likely = self.likely_end.and_then(|end| match adjacent {
            Some(closers) if closers.end == end.end => Some(end),
            _ => is_outside_prose.then(|| self.before_prose(end)),
        });
        let lone = adjacent.filter(|it| it.starts_line && it.count() == 1);
        let end = match mark.tag {
            Tag::Function => likely.or(lone),
            Tag::Call => likely.filter(|end| end.function),
            // After a lone `</parameter>`, the earlier tags were part of a value.
            _ => likely.filter(|end| end.is_complete() && lone.is_none()),
        };
        self.before_call_tag = lone.filter(|_| mark.tag == Tag::Call);
        self.has_quote |= mark.tag != Tag::Parameter;
        end
    }

    /// Something else has followed the closing tags.
    fn leave_closers(&mut self, text: &str) {
        let is_likely = |it: &Closers| it.count() >= 2 && (it.starts_line || self.is_inline(text));
        let closers = self.closers.filter(|it| is_likely(it) && self.outranks_likely_end(*it));
        (self.closers, self.likely_end) = (None, closers.or(self.likely_end));
    }

    fn outranks_likely_end(&self, later: Closers) -> bool {
        match self.likely_end {
            Some(earlier) if earlier.is_complete() => later.is_complete() && later.starts_line,
            Some(_) => later.count() >= 2,
            None => true,
        }
    }

    /// A function with neither tag of a call around it, and words after it, is only an example.
    fn before_prose(&self, end: Closers) -> Closers {
        Closers { function: end.function && (self.is_wrapped || end.call), ..end }
    }

    /// The template puts a value on lines of its own, but a model may write all in one line.
    fn is_inline(&self, text: &str) -> bool {
        self.marks.first().is_some_and(|first| !first.ends_line(text))
    }

    fn verdict(&self, end: Closers, text: &str, tools: &[Value]) -> Verdict {
        let schema = offered(tools, &self.name).map_or(&Value::Null, |it| &it["parameters"]);
        let count = self.marks.partition_point(|mark| mark.span.end <= end.parameters_end);
        // With neither, more parameters may have been meant.
        let arguments = (end.function || end.call)
            .then(|| parameters::parse(&text[..end.parameters_end], &self.marks[..count], schema))
            .flatten();
        let call = arguments.map(|arguments| Call { name: self.name.clone(), arguments });
        Verdict { call, length: end.end }
    }
}
