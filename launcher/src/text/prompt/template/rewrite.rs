//! Edits a template's source where minijinja offers no hook to make it act like Jinja.
//!
//! No edit adds or removes a line, so errors keep their line numbers.

/// The filter that every loop's iterable goes through.
pub const ITERABLE: &str = "__iterable";
/// Marks a call of a dict's method, which a key of the same name would otherwise hide.
pub const METHOD_PREFIX: &str = "__dict_";

/// The operators and keywords with a precedence no higher than that of `~`.
const LOOSER_THAN_CONCAT: [&str; 16] = [
    "~",
    "+",
    "-",
    ",",
    ":",
    "=",
    "!",
    "<",
    ">",
    "if",
    "else",
    "and",
    "or",
    "not",
    "in",
    "recursive",
];

pub fn rewrite(source: &str) -> String {
    // Jinja reads every line ending as `\n`.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut out = String::with_capacity(source.len());
    let mut rest = source.as_str();
    while let Some(brace) = rest.find('{') {
        out.push_str(&rest[..brace]);
        rest = &rest[brace..];
        let verbatim = match rest.get(..2) {
            Some("{#") => rest.find("#}").unwrap_or(rest.len()),
            Some("{{" | "{%") => {
                let mut tag = Tag::read(rest);
                tag.rewrite();
                let length = tag.write(rest, &mut out);
                rest = &rest[length..];
                if tag.is("raw") { raw_length(rest) } else { 0 }
            }
            _ => 1,
        };
        out.push_str(&rest[..verbatim]);
        rest = &rest[verbatim..];
    }
    out + rest
}

fn raw_length(text: &str) -> usize {
    let is_end = |at: &usize| {
        text[at + 2..].trim_start_matches(['-', '+']).trim_start().starts_with("endraw")
    };
    text.match_indices("{%").map(|(at, _)| at).find(is_end).unwrap_or(text.len())
}

/// A name, a literal or one mark of punctuation.
struct Token<'a> {
    text: &'a str,
    start: usize,
    /// How many brackets enclose it.
    depth: usize,
    replacement: Option<&'static str>,
    before: String,
    after: String,
}

/// The tokens between `{{` and `}}`, or `{%` and `%}`.
struct Tag<'a> {
    is_statement: bool,
    tokens: Vec<Token<'a>>,
}

impl<'a> Tag<'a> {
    fn read(source: &'a str) -> Self {
        let is_statement = source.starts_with("{%");
        let close = if is_statement { "%}" } else { "}}" };
        let mut start = if source[2..].starts_with(['-', '+']) { 3 } else { 2 };
        let mut tokens = Vec::new();
        let mut depth = 0_usize;
        loop {
            let rest = source[start..].trim_start();
            start = source.len() - rest.len();
            let closes = rest.strip_prefix(['-', '+']).unwrap_or(rest).starts_with(close);
            if rest.is_empty() || (depth == 0 && closes) {
                return Self { is_statement, tokens };
            }
            let text = &rest[..token_length(rest)];
            depth = depth.saturating_sub(matches!(text, ")" | "]" | "}").into());
            let (before, after) = Default::default();
            tokens.push(Token { text, start, depth, replacement: None, before, after });
            depth += usize::from(matches!(text, "(" | "[" | "{"));
            start += text.len();
        }
    }

    fn is(&self, statement: &str) -> bool {
        self.is_statement && self.tokens.first().is_some_and(|token| token.text == statement)
    }

    fn rewrite(&mut self) {
        // `generation` blocks only mark text for training, but they do open a scope.
        for (statement, scope) in [("generation", "with"), ("endgeneration", "endwith")] {
            if self.is(statement) {
                self.tokens[0].replacement = Some(scope);
            }
        }
        for at in 0..self.tokens.len() {
            match self.tokens[at].text {
                "~" => self.stringify_operands(at),
                "items" | "keys" | "values" | "get" if self.is_method_call(at) => {
                    self.tokens[at].before.push_str(METHOD_PREFIX);
                }
                _ => {}
            }
        }
        if self.is("for") {
            self.check_loop_iterable();
        }
    }

    fn is_method_call(&self, at: usize) -> bool {
        let text = |at: usize| self.tokens.get(at).map(|token| token.text);
        at > 0 && text(at - 1) == Some(".") && text(at + 1) == Some("(")
    }

    /// `~` would print floats and containers in minijinja's own way.
    fn stringify_operands(&mut self, at: usize) {
        let depth = self.tokens[at].depth;
        let in_operand = |token: &&Token| {
            token.depth > depth
                || (token.depth == depth && !LOOSER_THAN_CONCAT.contains(&token.text))
        };
        let first = usize::from(self.is_statement).min(at);
        let start = at - self.tokens[first..at].iter().rev().take_while(in_operand).count();
        let end = at + 1 + self.tokens[at + 1..].iter().take_while(in_operand).count();
        // In a chain, the left operand is already wrapped, as the previous `~`'s right operand.
        if start == 0 || self.tokens[start - 1].text != "~" {
            self.filter(start, at, "string");
        }
        self.filter(at + 1, end, "string");
    }

    fn check_loop_iterable(&mut self) {
        let find = |from: usize, texts: &[&str]| {
            let is_wanted = |token: &Token| token.depth == 0 && texts.contains(&token.text);
            (from..self.tokens.len()).find(|&at| is_wanted(&self.tokens[at]))
        };
        if let Some(keyword) = find(0, &["in"]) {
            let end = find(keyword + 1, &["if", "recursive"]).unwrap_or(self.tokens.len());
            self.filter(keyword + 1, end, ITERABLE);
        }
    }

    fn filter(&mut self, start: usize, end: usize, filter: &str) {
        if start < end {
            self.tokens[start].before.push_str(" ((");
            self.tokens[end - 1].after += &format!(")|{filter})");
        }
    }

    /// Writes the tag up to its last token, and returns how much of `source` that covers.
    fn write(&self, source: &str, out: &mut String) -> usize {
        out.push_str(&source[..2]);
        let mut written = 2;
        for token in &self.tokens {
            let text = token.replacement.unwrap_or(token.text);
            out.extend([&source[written..token.start], &token.before, text, &token.after]);
            written = token.start + token.text.len();
        }
        written
    }
}

fn token_length(text: &str) -> usize {
    let is_name = |c: char| c.is_alphanumeric() || c == '_';
    let mut chars = text.char_indices();
    let Some((_, first)) = chars.next() else { return 0 };
    let mut previous = first;
    let end = match first {
        '"' | '\'' => chars.find_map(|(at, c)| {
            let escaped = previous == '\\';
            previous = if escaped { ' ' } else { c };
            (c == first && !escaped).then_some(at + 1)
        }),
        _ if is_name(first) => chars.find_map(|(at, c)| {
            let is_exponent_sign =
                first.is_ascii_digit() && matches!((previous, c), ('e' | 'E', '+' | '-'));
            previous = c;
            (!is_name(c) && !is_exponent_sign).then_some(at)
        }),
        _ => Some(first.len_utf8()),
    };
    end.unwrap_or(text.len())
}
