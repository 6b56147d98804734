//! Follows JSON text just closely enough to know its depth, and what is inside a string.

use serde_json::Value;

#[derive(Clone, Copy, Debug, Default)]
pub(in crate::text::reply) struct JsonCursor {
    /// How many objects are open.
    pub objects: usize,
    pub lists: usize,
    pub is_in_string: bool,
    is_escaped: bool,
}

impl JsonCursor {
    pub fn step(&mut self, character: char) {
        match character {
            _ if self.is_escaped => self.is_escaped = false,
            '"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => self.is_escaped = character == '\\',
            '{' => self.objects += 1,
            '}' => self.objects = self.objects.saturating_sub(1),
            '[' => self.lists += 1,
            ']' => self.lists = self.lists.saturating_sub(1),
            _ => {}
        }
    }

    /// Steps over `character` and adds it to `json`. In a string, a control character is escaped.
    pub fn copy(&mut self, character: char, json: &mut String) {
        if self.is_in_string && character < ' ' {
            // A backslash before it escapes nothing, so it is meant as itself.
            json.extend(self.is_escaped.then_some('\\'));
            *json += Value::from(character.to_string()).to_string().trim_matches('"');
        } else {
            json.push(character);
        }
        self.step(character);
    }
}

/// Models often leave the line breaks and tabs of a long string raw, which JSON forbids.
pub(in crate::text::reply) fn escape_controls(text: &str) -> String {
    let (mut cursor, mut json) = (JsonCursor::default(), String::new());
    text.chars().for_each(|character| cursor.copy(character, &mut json));
    json
}

/// The same for a text that is still growing.
#[derive(Clone, Debug, Default)]
pub(super) struct ControlEscaper {
    pub json: String,
    cursor: JsonCursor,
    copied_bytes: usize,
}

impl ControlEscaper {
    /// `text` starts with all that it has been given before.
    pub fn extend(&mut self, text: &str) {
        text[self.copied_bytes..].chars().for_each(|it| self.cursor.copy(it, &mut self.json));
        self.copied_bytes = text.len();
    }
}
