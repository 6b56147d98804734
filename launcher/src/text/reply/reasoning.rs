//! Takes the thinking off the front of a reply.

use std::mem::take;
use std::sync::Arc;

use serde_json::Value;

use super::Ending;
use super::lexer::{Lexeme, Lexer, THINK, THINK_END, Tag};
use super::scanner::{Scanner, Segment};
use super::tool_call::Call;
use super::whitespace::Spacing;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    /// Before anything but whitespace, where thinking may still begin.
    Start,
    /// Just after `<think>`.
    Opened,
    Inside,
    /// Just after `</think>`.
    Closed,
    Answer,
}

/// What a part of the reply has settled.
#[derive(Clone, Debug, Default)]
pub(super) struct Split {
    pub reasoning: String,
    /// Those that a reply ends with when it never closes its thinking.
    pub calls: Vec<Call>,
    pub answer: String,
}

#[derive(Clone, Debug)]
pub(super) struct Thinking {
    place: Place,
    lexer: Lexer,
    scanner: Scanner,
    spacing: Spacing,
    after_line_break: bool,
    /// The whitespace at the start, or the text of `calls`.
    held: String,
    /// Those that the thinking so far ends with. If it goes on or closes, they were only mentioned.
    calls: Vec<Call>,
    split: Split,
}

impl Thinking {
    /// The prompt's template may have opened it.
    pub fn after(prompt: &str, tools: Arc<[Value]>) -> Self {
        let is_open = prompt.trim_end().ends_with(THINK);
        let (lexer, spacing, after_line_break, held, calls, split) = Default::default();
        let (place, scanner) =
            (if is_open { Place::Opened } else { Place::Start }, Scanner::new(tools));
        Self { place, lexer, scanner, spacing, after_line_break, held, calls, split }
    }

    pub fn push(&mut self, text: &str) -> Split {
        if self.place == Place::Answer {
            return Split { answer: text.into(), ..Split::default() };
        }
        self.lexer.push(text).iter().for_each(|lexeme| self.read(lexeme));
        if self.place == Place::Answer {
            self.lexer.finish().iter().for_each(|lexeme| self.read(lexeme));
        }
        take(&mut self.split)
    }

    pub fn finish(&mut self, ending: Ending) -> Split {
        self.lexer.finish().iter().for_each(|lexeme| self.read(lexeme));
        if self.place == Place::Inside {
            self.finish_scanner(ending);
        }
        match self.place {
            Place::Start => self.split.answer += &take(&mut self.held),
            // A reply that was cut off might still have closed its thinking.
            Place::Inside if ending == Ending::EndToken && !self.calls.is_empty() => {
                self.split.calls = take(&mut self.calls);
            }
            Place::Inside => {
                self.write("");
                self.split.reasoning += &self.spacing.finish();
            }
            _ => {}
        }
        take(&mut self.split)
    }

    fn read(&mut self, lexeme: &Lexeme) {
        match (self.place, lexeme.tag()) {
            (Place::Start, _) if lexeme.is_space() => lexeme.append_to(&mut self.held),
            (Place::Opened | Place::Closed, _) if lexeme.is_space() => {}
            (Place::Start | Place::Opened, Some(Tag::Think)) => {
                self.held.clear();
                self.place = Place::Opened;
            }
            (Place::Closed, Some(Tag::ThinkEnd)) => {}
            (Place::Start | Place::Closed | Place::Answer, _) => {
                self.place = Place::Answer;
                self.split.answer += &take(&mut self.held);
                lexeme.append_to(&mut self.split.answer);
            }
            (Place::Opened | Place::Inside, _) => self.read_inside(lexeme),
        }
    }

    fn read_inside(&mut self, lexeme: &Lexeme) {
        self.place = Place::Inside;
        let starts_line = self.after_line_break;
        self.after_line_break = matches!(lexeme, Lexeme::Char('\n'));
        // In the middle of an argument's line the tag is text, if that call comes to an end.
        let closes =
            lexeme.tag() == Some(Tag::ThinkEnd) && (starts_line || !self.scanner.is_in_value());
        let mut segments = Vec::new();
        if closes {
            self.scanner.finish(Ending::Length, &mut segments);
            segments.push(Segment::Text(THINK_END.into()));
        } else {
            self.scanner.read(lexeme, &mut segments);
        }
        self.absorb(segments);
    }

    fn finish_scanner(&mut self, ending: Ending) {
        let mut segments = Vec::new();
        self.scanner.finish(ending, &mut segments);
        self.absorb(segments);
    }

    fn absorb(&mut self, segments: Vec<Segment>) {
        let mut after = String::new();
        for segment in segments {
            match segment {
                Segment::Text(text) | Segment::Markup(text, _) if self.place != Place::Inside => {
                    after += &text;
                }
                Segment::Markup(text, call) => {
                    self.held += &text;
                    self.calls.extend(call);
                }
                Segment::Text(text) if !self.calls.is_empty() && text.trim().is_empty() => {
                    self.held += &text;
                }
                Segment::Text(text) => match text.split_once(THINK_END) {
                    Some((last, rest)) => {
                        self.write(last);
                        (self.place, after) = (Place::Closed, rest.into());
                    }
                    None => self.write(&text),
                },
            }
        }
        if self.place != Place::Inside {
            let mut unread = Vec::new();
            self.scanner.finish(Ending::Length, &mut unread);
            after.extend(unread.into_iter().map(|(Segment::Text(it) | Segment::Markup(it, _))| it));
            Lexer::all(&after).iter().for_each(|lexeme| self.read(lexeme));
        }
    }

    fn write(&mut self, text: &str) {
        self.calls.clear();
        self.split.reasoning += &self.spacing.push(&(take(&mut self.held) + text));
    }
}
