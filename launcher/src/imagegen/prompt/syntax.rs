//! compel's prompt syntax. Whatever is not well formed there is plain text, up to the next space.

/// Bounds the stack, and how often text after unclosed brackets is read again.
const MAX_DEPTH: usize = 32;
const SPACES: [char; 4] = [' ', '\t', '\r', '\n'];
const PUNCTUATION: [char; 8] = ['(', ')', '"', ',', '.', '+', '-', '='];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SyntaxError {
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    #[error("its brackets are nested deeper than the limit of {MAX_DEPTH}")]
    TooDeep,
    #[error(".and() needs no weights, or one number for each of its {0} parts")]
    PartWeights(usize),
}

/// A prompt of its own, which `.and()` joins to others.
#[derive(Debug, PartialEq)]
pub struct Subprompt {
    pub fragments: Vec<Fragment>,
    pub weight: f64,
}

/// The longest run of text that has one weight.
#[derive(Debug, PartialEq)]
pub struct Fragment {
    pub text: String,
    pub weight: f64,
}

enum Node<'a> {
    Text(&'a str),
    Group(Vec<Node<'a>>),
    Weighted(Box<Node<'a>>, f64),
}

/// What was read and the text after it, or `None` if the text starts with no such thing.
type Parsed<'a, T> = Result<Option<(T, &'a str)>, SyntaxError>;

pub fn parse(prompt: &str) -> Result<Vec<Subprompt>, SyntaxError> {
    if is_blank(prompt) {
        return Ok(Vec::new());
    }
    if prompt.contains(['\x0b', '\x0c']) {
        return Err(SyntaxError::Unsupported("a form feed or vertical tab"));
    }
    let prompt = space_commas(prompt);
    let nodes = match conjunction(&prompt)? {
        Some(parts) => parts,
        None => vec![(free_text(&prompt)?, 1.0)],
    };
    let mut parts = Vec::new();
    for (node, weight) in nodes {
        let mut fragments = Vec::new();
        flatten(&node, 1.0, &mut fragments)?;
        if !fragments.is_empty() {
            parts.push(Subprompt { fragments, weight });
        }
    }
    Ok(parts)
}

/// Python's `str.isspace`.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

fn is_blank(text: &str) -> bool {
    text.chars().all(is_space)
}

/// Puts a space after each comma, as compel does: a comma that directly follows another gets none.
fn space_commas(prompt: &str) -> String {
    let mut spaced = String::new();
    let mut characters = prompt.chars().peekable();
    while let Some(character) = characters.next() {
        spaced.push(character);
        if let Some(next) = characters.next_if(|&next| character == ',' && !is_space(next)) {
            spaced.extend([' ', next]);
        }
    }
    spaced
}

fn skip_spaces(text: &str) -> &str {
    text.trim_start_matches(SPACES)
}

/// The text after these words, each of which may follow spaces.
fn after<'a>(text: &'a str, words: &[&str]) -> Option<&'a str> {
    words.iter().try_fold(text, |rest, word| skip_spaces(rest).strip_prefix(word))
}

/// `("a", "b").and(1, 0.5)` at the start. compel drops whatever follows it.
fn conjunction(prompt: &str) -> Result<Option<Vec<(Node<'_>, f64)>>, SyntaxError> {
    let mut parts = Vec::new();
    let (mut rest, mut opener) = (prompt, "(");
    while let Some(next) = after(rest, &[opener]).map(skip_spaces) {
        let part;
        (part, rest) = match (operand(next, 0)?, quotation(next)?) {
            (Some(read), _) => read,
            (None, Some((inside, rest))) => (free_text(inside)?, rest),
            (None, None) => return Ok(None),
        };
        parts.push(part);
        opener = ",";
    }
    if parts.is_empty() {
        return Ok(None);
    }
    if after(rest, &[")", ".blend", "("]).is_some() {
        return Err(SyntaxError::Unsupported(".blend()"));
    }
    let call = [".and", ".add"].iter().find_map(|name| after(rest, &[")", name, "("]));
    let Some((list, _)) = call.and_then(|rest| rest.split_once(')')) else { return Ok(None) };
    let weights: Option<Vec<f64>> = match skip_spaces(list) {
        "" => Some(vec![1.0; parts.len()]),
        list => list.split(',').map(part_weight).collect(),
    };
    let weights = weights.filter(|weights| weights.len() == parts.len());
    let weights = weights.ok_or(SyntaxError::PartWeights(parts.len()))?;
    Ok(Some(parts.into_iter().zip(weights).collect()))
}

fn part_weight(text: &str) -> Option<f64> {
    let text = text.trim_matches(SPACES);
    let (sign, digits) = text.strip_prefix('-').map_or((1.0, text), |digits| (-1.0, digits));
    number(digits).filter(|(_, rest)| rest.is_empty()).map(|(value, _)| sign * value)
}

/// Text outside all brackets, which may hold anything.
fn free_text(text: &str) -> Result<Node<'_>, SyntaxError> {
    let mut nodes = Vec::new();
    let mut rest = skip_spaces(text);
    while !rest.is_empty() {
        let (node, next) = match phrase(rest, 0)? {
            None | Some((Node::Text(_), _)) => {
                let (word, next) = rest.split_at(rest.find(SPACES).unwrap_or(rest.len()));
                (Node::Text(word), next)
            }
            Some(read) => read,
        };
        nodes.push(node);
        rest = skip_spaces(next);
    }
    Ok(Node::Group(nodes))
}

/// Text in brackets or quotes, as far as it is well formed.
fn strict_text(text: &str, depth: usize) -> Result<(Node<'_>, &str), SyntaxError> {
    if depth > MAX_DEPTH {
        return Err(SyntaxError::TooDeep);
    }
    let mut nodes = Vec::new();
    let mut rest = skip_spaces(text);
    loop {
        let (node, next) = match phrase(rest, depth)? {
            Some(read) => read,
            None if rest.starts_with([',', '.']) => (Node::Text(&rest[..1]), &rest[1..]),
            None => return Ok((Node::Group(nodes), rest)),
        };
        nodes.push(node);
        rest = skip_spaces(next);
    }
}

/// An operand, with its weight if it has one.
fn phrase(text: &str, depth: usize) -> Parsed<'_, Node<'_>> {
    if ["withLora", "useLora"].iter().any(|name| after(text, &[name, "("]).is_some()) {
        return Err(SyntaxError::Unsupported("withLora() or useLora()"));
    }
    let Some((node, rest)) = operand(text, depth)? else { return Ok(None) };
    if after(rest, &[".swap", "("]).is_some() {
        return Err(SyntaxError::Unsupported(".swap()"));
    }
    if let Some(argument) = after(rest, &[".attend", "("])
        && let Some((weight, next)) = weight(skip_spaces(argument))?
        && let Some(next) = after(next, &[")"])
    {
        return Ok(Some((Node::Weighted(Box::new(node), weight), next)));
    }
    let suffix = if matches!(node, Node::Text(_)) { signs(rest) } else { weight(rest)? };
    Ok(Some(match suffix {
        Some((weight, next)) => (Node::Weighted(Box::new(node), weight), next),
        None => (node, rest),
    }))
}

/// Brackets, quotes or a word. Only a word gives [`Node::Text`].
fn operand(text: &str, depth: usize) -> Parsed<'_, Node<'_>> {
    if let Some(inside) = text.strip_prefix('(') {
        let (node, rest) = strict_text(inside, depth + 1)?;
        return Ok(rest.strip_prefix(')').map(|rest| (node, rest)));
    }
    if let Some((inside, rest)) = quotation(text)? {
        if is_blank(inside) {
            return Ok(Some((Node::Group(vec![Node::Text("")]), rest)));
        }
        let (node, unread) = strict_text(inside, depth + 1)?;
        return Ok(unread.is_empty().then_some((node, rest)));
    }
    let (word, rest) = text.split_at(word_length(text));
    Ok((!word.is_empty()).then_some((Node::Text(word), rest)))
}

/// A quoted string, which ends on its line: at the first unescaped quote, or else at the last
/// escaped one.
fn quotation(text: &str) -> Parsed<'_, &str> {
    let Some(body) = text.strip_prefix('"') else { return Ok(None) };
    let mut end = None;
    let stops = body.match_indices(['"', '\n', '\r']);
    for (index, _) in stops.take_while(|&(_, stop)| stop == "\"") {
        end = Some(index);
        if !body[..index].ends_with('\\') {
            break;
        }
    }
    let Some(end) = end else { return Ok(None) };
    let is_code = |character: char| character.is_ascii_digit() || "tnfrxu".contains(character);
    if body[..end].split('\\').skip(1).any(|escaped| escaped.starts_with(is_code)) {
        return Err(SyntaxError::Unsupported("an escape such as \\n inside quotes"));
    }
    Ok(Some((&body[..end], &body[end + 1..])))
}

/// A word contains punctuation only if it is escaped, or is a `+` or `-` that more of the word
/// follows.
fn word_length(text: &str) -> usize {
    let is_plain =
        |character: &char| !SPACES.contains(character) && !PUNCTUATION.contains(character);
    let mut characters = text.char_indices().peekable();
    while let Some((index, character)) = characters.next() {
        match character {
            '\\' => _ = characters.next_if(|(_, next)| PUNCTUATION.contains(next)),
            '+' | '-' if characters.peek().is_some_and(|(_, next)| is_plain(next)) => {}
            _ if is_plain(&character) => {}
            _ => return index,
        }
    }
    text.len()
}

fn weight(text: &str) -> Parsed<'_, f64> {
    let rest =
        text.trim_start_matches(|character: char| character.is_numeric() || character == '.');
    let digits = &text[..text.len() - rest.len()];
    if digits.contains('.') && !digits.is_ascii() {
        return Err(SyntaxError::Unsupported("a weight with digits other than 0 to 9"));
    }
    Ok(signs(text).or_else(|| number(text)))
}

fn signs(text: &str) -> Option<(f64, &str)> {
    [('+', 1.1_f64), ('-', 0.9)].into_iter().find_map(|(sign, base)| {
        let rest = text.trim_start_matches(sign);
        let count = text.len() - rest.len();
        (count > 0).then(|| (base.powf(count as f64), rest))
    })
}

fn number(text: &str) -> Option<(f64, &str)> {
    let is_digit = |character: char| character.is_ascii_digit();
    let rest = text.trim_start_matches(is_digit);
    let rest = rest.strip_prefix('.').map_or(rest, |rest| rest.trim_start_matches(is_digit));
    Some((text[..text.len() - rest.len()].parse().ok()?, rest))
}

fn flatten(node: &Node, weight: f64, fragments: &mut Vec<Fragment>) -> Result<(), SyntaxError> {
    match node {
        Node::Group(nodes) => nodes.iter().try_for_each(|node| flatten(node, weight, fragments))?,
        Node::Weighted(node, factor) => flatten(node, weight * factor, fragments)?,
        Node::Text(text) => {
            // compel unescapes twice, and then once more for every word that it joins on.
            let text = unescape(&unescape(text));
            if unescape(&text) != text {
                return Err(SyntaxError::Unsupported("a bracket or quote after three backslashes"));
            }
            match fragments.last_mut().filter(|last| last.weight == weight) {
                Some(last) => last.text.extend([" ", &text]),
                None => fragments.push(Fragment { text, weight }),
            }
        }
    }
    Ok(())
}

fn unescape(text: &str) -> String {
    text.replace("\\(", "(").replace("\\)", ")").replace("\\\"", "\"")
}
