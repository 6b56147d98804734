//! Reads one character at a time, so that it cannot matter where the text was cut.

use std::mem::{replace, take};
use std::sync::Arc;

use serde_json::Value;

use super::call::CallBody;

const THINK: &str = "<think>";
const THINK_END: &str = "</think>";
const CALL: &str = "<tool_call>";
const CALL_END: &str = "</tool_call>";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// A whole call. `arguments` is the text of a JSON object.
    Call {
        name: String,
        arguments: String,
    },
}

#[derive(Clone, Debug)]
enum Place {
    /// Before anything but whitespace, where thinking may still begin.
    Start,
    Reasoning,
    Content,
    Call(CallBody),
}

/// Follows one answer. Whitespace that only sets its parts apart is dropped, and whatever fails to
/// be a call is content.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    tools: Arc<[Value]>,
    place: Place,
    /// What may be the start of a tag.
    tag: String,
    /// Whitespace, held until it is known whether a tag follows.
    gap: String,
    /// The gap opens the reasoning or the content, after a tag.
    gap_leads: bool,
    gap_follows_call: bool,
    has_content: bool,
    pieces: Vec<Piece>,
}

impl ReplyParser {
    /// `prompt` is the rendered prompt, whose template may have opened the thinking. `tools` are
    /// OpenAI's tool objects; without any, no call is looked for.
    pub fn new(prompt: &str, tools: &[Value]) -> Self {
        let is_thinking = prompt.trim_end().ends_with(THINK);
        Self {
            tools: tools.into(),
            place: if is_thinking { Place::Reasoning } else { Place::Start },
            tag: String::new(),
            gap: String::new(),
            gap_leads: is_thinking,
            gap_follows_call: false,
            has_content: false,
            pieces: Vec::new(),
        }
    }

    /// The pieces that `text` settles.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        text.chars().for_each(|character| self.read(character));
        take(&mut self.pieces)
    }

    /// What was held back, now that the answer has ended.
    pub fn finish(mut self) -> Vec<Piece> {
        self.give_up_tag();
        self.give_up_call();
        if !self.gap_follows_call {
            self.write("");
        }
        self.pieces
    }

    /// The tags that mean something here.
    fn tags(&self) -> &'static [&'static str] {
        match (&self.place, self.tools.is_empty()) {
            (Place::Start, true) => &[THINK],
            (Place::Start, false) => &[THINK, CALL],
            (Place::Reasoning, _) => &[THINK_END],
            (Place::Content, true) => &[],
            (Place::Content, false) => &[CALL],
            (Place::Call(body), _) if body.is_in_value() => &[],
            (Place::Call(_), _) => &[CALL, CALL_END],
        }
    }

    fn read(&mut self, character: char) {
        if character == '<' {
            self.give_up_tag();
        }
        self.tag.push(character);
        match self.tags().iter().find(|tag| tag.starts_with(&self.tag)) {
            Some(&tag) if tag == self.tag => {
                self.tag.clear();
                self.read_tag(tag);
            }
            Some(_) => {}
            None => self.give_up_tag(),
        }
    }

    fn give_up_tag(&mut self) {
        take(&mut self.tag).chars().for_each(|character| self.read_text(character));
    }

    fn read_text(&mut self, character: char) {
        if let Place::Call(body) = &mut self.place {
            body.push(character);
            if body.is_malformed() {
                self.give_up_call();
            }
        } else if character.is_whitespace() && (self.gap_leads || !self.tags().is_empty()) {
            self.gap.push(character);
        } else {
            self.write(character.encode_utf8(&mut [0; 4]));
        }
    }

    fn read_tag(&mut self, tag: &str) {
        match tag {
            THINK | THINK_END => {
                self.place = if tag == THINK { Place::Reasoning } else { Place::Content };
                self.gap_leads = true;
            }
            CALL => {
                self.give_up_call();
                self.place = Place::Call(CallBody::default());
            }
            _ => self.end_call(),
        }
    }

    fn end_call(&mut self) {
        if let Place::Call(body) = &self.place
            && let Some(call) = body.parse(&self.tools)
        {
            self.pieces.push(call);
            self.place = Place::Content;
            self.gap.clear();
            // Content on both sides of a call must not run together.
            self.gap_leads = !self.has_content;
            self.gap_follows_call = true;
        } else {
            self.give_up_call();
            self.write(CALL_END);
        }
    }

    fn give_up_call(&mut self) {
        match replace(&mut self.place, Place::Content) {
            Place::Call(body) => {
                let text = body.text().trim_end();
                self.write(CALL);
                self.write(text);
                self.gap.push_str(&body.text()[text.len()..]);
            }
            other => self.place = other,
        }
    }

    /// Adds the gap and `text` to the reasoning or the content.
    fn write(&mut self, text: &str) {
        let mut written = take(&mut self.gap);
        if take(&mut self.gap_leads) {
            written.clear();
        }
        written.push_str(text);
        self.gap_follows_call = false;
        if written.is_empty() {
            return;
        }
        let is_reasoning = matches!(self.place, Place::Reasoning);
        if !is_reasoning {
            self.place = Place::Content;
            self.has_content = true;
        }
        match (self.pieces.last_mut(), is_reasoning) {
            (Some(Piece::Reasoning(last)), true) | (Some(Piece::Content(last)), false) => {
                last.push_str(&written);
            }
            (_, true) => self.pieces.push(Piece::Reasoning(written)),
            (_, false) => self.pieces.push(Piece::Content(written)),
        }
    }
}
