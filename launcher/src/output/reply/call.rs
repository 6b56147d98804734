//! The text between a call's tags, followed just closely enough to know where it ends.

use serde_json::Value;

use super::{Piece, hermes, xml};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Place {
    #[default]
    Blank,
    Json,
    JsonString,
    JsonEscape,
    Xml,
    XmlValue,
    Malformed,
}

#[derive(Clone, Debug, Default)]
pub(super) struct CallBody {
    text: String,
    place: Place,
}

impl CallBody {
    pub fn push(&mut self, character: char) {
        self.text.push(character);
        self.place = match (self.place, character) {
            (Place::Blank, '{') => Place::Json,
            (Place::Blank, '<') => Place::Xml,
            (Place::Blank, _) if !character.is_whitespace() => Place::Malformed,
            (Place::Json, '"') | (Place::JsonEscape, _) => Place::JsonString,
            (Place::JsonString, '"') => Place::Json,
            (Place::JsonString, '\\') => Place::JsonEscape,
            // JSON forbids it, so a missing quote does not swallow the calls that follow.
            (Place::JsonString, '\n') => Place::Malformed,
            (Place::Xml, _) if self.text.ends_with(xml::PARAMETER) => Place::XmlValue,
            (Place::XmlValue, _) if self.text.ends_with(xml::PARAMETER_END) => Place::Xml,
            (place, _) => place,
        };
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Inside an argument, the call's own tags are text.
    pub fn is_in_value(&self) -> bool {
        matches!(self.place, Place::JsonString | Place::JsonEscape | Place::XmlValue)
    }

    pub fn is_malformed(&self) -> bool {
        self.place == Place::Malformed
    }

    pub fn parse(&self, tools: &[Value]) -> Option<Piece> {
        let (name, arguments) = match self.place {
            Place::Json => hermes::parse(self.text.trim())?,
            Place::Xml => xml::parse(self.text.trim(), tools)?,
            _ => return None,
        };
        (!name.is_empty()).then_some(Piece::Call { name, arguments })
    }
}
