//! Python's `str` methods that define whitespace or line ends differently from Rust.

/// `str.isspace`, which also counts the four ASCII separators.
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&c)
}

/// `str.strip`, `str.lstrip` or `str.rstrip`, as `method` says.
pub fn strip<'a>(text: &'a str, method: &str, chars: Option<&str>) -> &'a str {
    let stripped = |c| chars.map_or_else(|| is_space(c), |chars| chars.contains(c));
    match method {
        "lstrip" => text.trim_start_matches(stripped),
        "rstrip" => text.trim_end_matches(stripped),
        _ => text.trim_matches(stripped),
    }
}

/// `str.split`, or `str.rsplit` when `from_end`, into at most `max_parts` parts.
pub fn split<'a>(
    text: &'a str,
    separator: Option<&str>,
    max_parts: usize,
    from_end: bool,
) -> Vec<&'a str> {
    let mut parts = match separator {
        Some(separator) if from_end => text.rsplitn(max_parts, separator).collect(),
        Some(separator) => text.splitn(max_parts, separator).collect(),
        None => words(text, max_parts, from_end),
    };
    if from_end {
        parts.reverse();
    }
    parts
}

fn words(mut rest: &str, max_parts: usize, from_end: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = strip(rest, if from_end { "rstrip" } else { "lstrip" }, None);
        let next = if from_end {
            rest.rsplit_once(is_space).map(|(rest, word)| (word, rest))
        } else {
            rest.split_once(is_space)
        };
        let Some((word, remainder)) = next.filter(|_| words.len() + 1 < max_parts) else { break };
        words.push(word);
        rest = remainder;
    }
    words.extend((!rest.is_empty()).then_some(rest));
    words
}

/// `str.splitlines`.
pub fn split_lines(mut rest: &str, keep_ends: bool) -> Vec<&str> {
    let ends_line =
        |c| matches!(c, '\n'..='\r' | '\u{1c}'..='\u{1e}' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while let Some((at, end)) = rest.match_indices(ends_line).next() {
        let next = at + if rest[at..].starts_with("\r\n") { 2 } else { end.len() };
        lines.push(&rest[..if keep_ends { next } else { at }]);
        rest = &rest[next..];
    }
    lines.extend((!rest.is_empty()).then_some(rest));
    lines
}
