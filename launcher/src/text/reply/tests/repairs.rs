//! Calls with missing or doubled tags, and tags inside values.

use super::*;

/// Writes a call of `f` from words, a line each. `[`, `(` and `KEY=` open a call, its function and
/// a parameter, and `]`, `)` and `;` close them.
pub fn xml(words: &str) -> String {
    let line = |word: &str| match word {
        "[" => "<tool_call>".into(),
        "]" => "</tool_call>".into(),
        "(" => "<function=f>".into(),
        ")" => "</function>".into(),
        ";" => "</parameter>".into(),
        _ => word.strip_suffix('=').map_or(word.into(), |key| format!("<parameter={key}>")),
    };
    words.split(' ').map(line).collect::<Vec<_>>().join("\n")
}

fn pair(text: &str, maybe: &str) -> Piece {
    call(&format!(r#"{{"text": {}, "maybe": {}}}"#, json!(text), json!(maybe)))
}

const WORDS: [&str; 10] = ["[", "(", "text=", "a", ";", "maybe=", "b", ";", ")", "]"];

#[test]
fn any_one_tag_may_be_doubled_and_any_but_a_name_missing() {
    let next = xml("[ ( text= c ; maybe= d ; ) ]");
    for at in (0..WORDS.len()).filter(|&at| !["a", "b"].contains(&WORDS[at])) {
        let (mut doubled, mut missing) = (WORDS.to_vec(), WORDS.to_vec());
        doubled.insert(at, WORDS[at]);
        let is_name = missing.remove(at).ends_with(['(', '=']);
        for (words, is_call) in [(doubled, true), (missing, !is_name)] {
            let text = xml(&words.join(" "));
            let first = if is_call { pair("a", "b") } else { content(&text) };
            assert_eq!(split(PROMPT, &text), std::slice::from_ref(&first), "{text}");
            let both = format!("{text}\n{next}");
            assert_eq!(split(PROMPT, &both), [first, pair("c", "d")], "{both}");
        }
    }
}

#[test]
fn several_tags_may_be_missing() {
    for words in [
        "( text= a ; maybe= b ; ) ( text= c ; maybe= d ; )",
        "[ ( text= a ; maybe= b ; ) ( text= c ; maybe= d ; ) ]",
        "[ ( text= a maybe= b ] [ ( text= c maybe= d ]",
        "[ ( text= a maybe= b ) [ ( text= c maybe= d )",
    ] {
        assert_eq!(split(PROMPT, &xml(words)), [pair("a", "b"), pair("c", "d")], "{words}");
    }
    for words in ["[ ( ) ]", "[ ( )", "( ) ]", "[ ( ]", "[ ( ( ) ) ] ]"] {
        assert_eq!(split(PROMPT, &xml(words)), [call("{}")], "{words}");
    }
}

#[test]
fn an_unclosed_value_may_end_with_a_tag_that_it_has_opened() {
    let text = xml("[ ( text= a ; maybe= <p> b </p> ) ]");
    assert_eq!(split(PROMPT, &text), [pair("a", "<p>\nb\n</p>")]);
}

#[test]
fn words_around_a_repaired_call_are_content() {
    for words in
        ["( text= a ; maybe= b ; ) ]", "[ ( text= a maybe= b ) ]", "[ ( text= a maybe= b ; )"]
    {
        let expected = [content("x"), pair("a", "b"), content("\ny"), counted()];
        assert_eq!(split(PROMPT, &format!("x\n\n{}\ny\n{XML}", xml(words))), expected, "{words}");
        assert_eq!(split(PROMPT, &format!("x {}\ny", xml(words))), expected[..3], "{words}");
    }
}

#[test]
fn a_call_may_be_written_in_one_line() {
    for words in ["[ ( text= a ; maybe= b ; ) ]", "[ ( text= a maybe= b ) ]"] {
        let text = xml(words).replace('\n', "");
        let expected = [pair("a", "b"), pair("a", "b"), content("c")];
        assert_eq!(split(PROMPT, &format!("{text}{text}c")), expected, "{text}");
    }
}

#[test]
fn tags_inside_a_value_stay_there() {
    let lines = ["x ) y", "x ] y", "x ) ] y", "x ; ) y", "x ; ) ] y", "x ] [ y", "x [", "x )", ";"];
    let quotes = ["x other= y ; z", "[ ( other= y ; ) ] [ ( ) ] z", "[ ( text= y ; maybe= z ; ) ]"];
    let told = ["x ) ] y [ z", "x ) ] [ z", "x ) ] y [ <function=NAME>", "x <function=NAME> y"];
    let others = [
        "s = '<function=f><parameter=a>'",
        "a = f\"<function={name}>\"\nb = f\"<parameter={k}>{v}</parameter>\"\nc = \"</function>\"",
        "Close with </parameter> or </parameter></function></tool_call>, then stop.",
        "Open with <tool_call>, <function=f> and <parameter=text>, in that order.",
        "It ends with </parameter>",
        "<function name=\"g\">\n<parameter name=\"h\">\n</parameter>\n</function>",
        "<parameter name=\"h\">\n</parameter>",
        &format!("{HERMES}\n{HERMES}"),
    ];
    for value in
        lines.into_iter().chain(quotes).chain(told).map(xml).chain(others.map(String::from))
    {
        for (text, maybe) in [(value.as_str(), "b"), ("a", value.as_str())] {
            let reply =
                xml("[ ( text= 1st ; maybe= 2nd ; ) ]").replace("1st", text).replace("2nd", maybe);
            assert_eq!(split(PROMPT, &reply), [pair(text, maybe)], "{reply}");
            assert_eq!(split(PROMPT, &format!("{reply}\n{XML}")), [pair(text, maybe), counted()]);
        }
    }
}

#[test]
fn what_could_be_read_in_two_ways_is_content() {
    for text in [
        xml("[ ( text= a [ ( text= b ; ) ]"),
        xml("[ ( text= a ; text= b ; ) ]"),
        xml("[ ( text= a other= b ; ) ]"),
        xml("[ ( text= a ; and maybe= b ; ) ]"),
        xml("[ ( text= a maybe= b ; ; ) ]"),
        xml("[ ( text= a<parameter=maybe> b ; ) ]"),
        xml("[ ( text= a ; <parameter:maybe> b ; ) ]"),
        xml("[ ( text= a ;"),
        xml("[ ( text= a </text> maybe= b </maybe> ) ]"),
        xml("[ ( text= a ; maybe= b </parameters> ) ]"),
        xml("[ ( text= a </parameter=text> maybe= b ; ) ]"),
        xml("[ ( text= a </parameter maybe= b ; ) ]"),
        xml("[ ( text= a @ b ; ) ]").replace('@', "<parameter name=\"maybe\">"),
        xml("``` ( text= a ; ) ```"),
        xml("<function=g> text= a ; ) ]"),
    ] {
        assert_eq!(split(PROMPT, &text), [content(&text)]);
    }
}

#[test]
fn a_call_quoted_in_one_that_is_cut_off_is_no_call() {
    let whole = xml("[ ( text= [ ( text= a ; ) ] [ ( text= b ; ) ] c ; ) ]");
    for end in 1..whole.len() {
        assert_eq!(cut_off(PROMPT, &whole[..end]), [content(&whole[..end])]);
    }
}

/// Were any of these read again for each repeat, the test would run for hours.
#[test]
fn a_long_run_of_tags_is_read_once() {
    const REPEATS: usize = 20_000;
    let one_line = xml("[ ( text=").replace('\n', "");
    for (start, repeated, calls) in [
        (xml("[ ( text= a "), xml("; "), 0),
        (xml("[ ( text= a "), xml("[ ( text= "), 0),
        (xml("[ ( text= a "), "b \n".into(), 0),
        (xml("[ ( list= "), "[ ".into(), 0),
        (HERMES[..40].into(), r#""a": {"#.into(), 0),
        (String::new(), xml("[ "), 0),
        (String::new(), r#"{"name": "#.into(), 0),
        (String::new(), format!("a {one_line}{} ", xml(" b ; )")), REPEATS),
    ] {
        let deltas = split(PROMPT, &(start + &repeated.repeat(REPEATS)));
        assert_eq!(deltas.iter().filter(|it| matches!(it, Piece::ToolCall { .. })).count(), calls);
    }
}

#[test]
fn hermes_tags_may_be_missing_or_doubled() {
    let object = r#"{"name": "f", "arguments": {"count": 1}}"#;
    for words in ["[ @", "@ ]", "[ [ @ ]", "[ @ ] ]"] {
        let text = xml(words).replace('@', object);
        assert_eq!(split(PROMPT, &text), [counted()], "{text}");
        let expected = [content("a"), counted(), counted(), content("\nb")];
        assert_eq!(split(PROMPT, &format!("a\n\n{text}\n{text}\nb")), expected, "{text}");
    }
    let text = xml("[ @ @ @ ]").replace('@', object);
    assert_eq!(split(PROMPT, &text), [counted(), counted(), counted()]);
}

#[test]
fn json_that_is_not_surely_one_call_is_content() {
    for text in [
        r#"{"name": "f", "arguments": {}}"#,
        r#"{"name": "g", "arguments": {}}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"count": 1}}, "text": "a"}}</tool_call>"#,
        r#"<tool_call>{"name": "g", "arguments": {"count": 1}, "name": "f"}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"text": "a", "text": "b"}}</tool_call>"#,
        r#"<tool_call>{"name": "f"}, {"name": "f"}</tool_call>"#,
    ] {
        assert_eq!(split(PROMPT, text), [content(text)]);
    }
}
