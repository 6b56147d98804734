//! Follows JSON text just closely enough to know its depth, and what is inside a string.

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
}
