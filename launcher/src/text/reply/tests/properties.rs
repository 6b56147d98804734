//! Property tests of the reply parser, on random sequences of tags.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::repairs::xml;
use super::*;
use crate::text::chat::{ToolCall, written_calls};
use crate::text::reply::format::CALL_FORMATS;
use crate::text::reply::lexer::Lexer;
use crate::text::reply::scanner::{Segment, ToolCallScanner};

fn answers() -> impl Strategy<Value = String> {
    let tags = "<think>|</think>|<tool_call>|</tool_call>|<function=f>|</function>|</parameter>";
    let scraps =
        "<parameter=text>|<parameter=count>\n|{\"name\": \"f\"}|<|</t|{|}|\"|\\| |\n|\n|a|é";
    let calls = [HERMES, XML, &XML[..45], &XML[12..], &XML[44..], &HERMES[..35], &XML[..25]];
    let part = select(tags.split('|').chain(scraps.split('|')).chain(calls).collect::<Vec<_>>());
    prop::collection::vec(part, 0..16).prop_map(|parts| parts.concat())
}

/// A format, and a text of its markers and of the parts of its calls.
fn replies() -> impl Strategy<Value = (ReplySyntax, String)> {
    select(&CALL_FORMATS[..]).prop_flat_map(|calls| {
        let syntax = formats::syntax(calls);
        let arguments = json!({"text": "a", "list": [1, {"b": "c"}]});
        let whole = written_calls(calls, &[ToolCall { id: None, name: "f".into(), arguments }]);
        let mut parts = vec![whole.clone(), syntax.think.opening(), syntax.think.closing()];
        let cuts = whole.char_indices().step_by(11).map(|(at, _)| whole.split_at(at));
        let scraps = cuts.flat_map(<[_; 2]>::from).chain("{|}|\"|\\| |\n|a|é".split('|'));
        parts.extend(scraps.map(String::from));
        parts.extend(syntax.markers().chain([syntax.think.answer]).map(String::from));
        prop::collection::vec(select(parts), 0..10)
            .prop_map(move |it| (syntax.clone(), it.concat()))
    })
}

fn endings() -> impl Strategy<Value = ReplyEnd> {
    select(vec![ReplyEnd::Eos, ReplyEnd::Length])
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn it_does_not_matter_where_the_text_is_cut(
        text in answers(),
        prompt in select(vec![PROMPT, THINKING_PROMPT]),
        stops in prop::collection::vec(select(vec!["\n\n", "é", "a<", "</tool_call>"]), 0..2),
        reason in endings(),
        cuts in prop::collection::vec(any::<bool>(), 1..20),
    ) {
        let stops = stops.into_iter().map(String::from).collect();
        let parser = parser(prompt).with_stops(stops);
        let mut cuts = cuts.into_iter().cycle();
        let parts: Vec<_> = text.split_inclusive(|_| cuts.next().unwrap()).collect();
        prop_assert_eq!(received(parser.clone(), &parts, reason), received(parser, &[&text], reason));
    }

    /// `received` also checks that a call's arguments are valid JSON exactly if it is whole.
    #[test]
    fn no_format_depends_on_where_its_text_is_cut(
        (syntax, text) in replies(),
        stops in prop::collection::vec(select(vec!["é", "a<", ">x"]), 0..2),
        reason in endings(),
    ) {
        let parser = ReplyParser::new(syntax).with_stops(stops.into_iter().map(String::from).collect());
        let parts: Vec<_> = text.split_inclusive(|_| true).collect();
        prop_assert_eq!(received(parser.clone(), &parts, reason), received(parser, &[&text], reason));
    }

    /// The scanner judges a call only by its whole text.
    #[test]
    fn streaming_a_call_does_not_change_it(text in answers(), reason in endings()) {
        let text = format!("a{text}");
        let syntax = ReplySyntax { tools: tools(), ..ReplySyntax::default() };
        let (mut scanner, mut segments) = (ToolCallScanner::new(syntax.clone().into()), Vec::new());
        Lexer::all(&text, &syntax).iter().for_each(|lexeme| scanner.read(lexeme, &mut segments));
        scanner.finish(reason, &mut segments);
        let whole = segments.into_iter().filter_map(|segment| match segment {
            Segment::Markup(_, Some(it)) => Some(Piece::ToolCall { name: it.name, arguments: it.arguments }),
            _ => None,
        });
        let mut streamed = joined(parser(PROMPT), &[&text], reason);
        streamed.retain(|piece| matches!(piece, Piece::ToolCall { .. }));
        prop_assert_eq!(streamed, whole.collect::<Vec<_>>());
    }

    #[test]
    fn an_answer_without_thinking_or_calls_comes_out_whole(text in answers()) {
        let text = format!("a{text}");
        let deltas = split(PROMPT, &text);
        if !deltas.iter().any(|delta| matches!(delta, Piece::ToolCall { .. })) {
            prop_assert_eq!(deltas, [content(&text)]);
        }
    }

    #[test]
    fn thinking_that_closes_is_all_reasoning(text in answers()) {
        let thought = format!("a{}", text.replace("</think>", ""));
        let deltas = split(THINKING_PROMPT, &format!("{thought}\n</think>\n\nb"));
        prop_assert_eq!(deltas, [reasoning(thought.trim_end()), content("b")]);
    }

    /// Each tag but a name is written from none to two times, and the reply may end anywhere.
    #[test]
    fn no_call_has_the_text_of_another(
        repeats in prop::collection::vec(select(vec![0, 1, 1, 1, 1, 2]), 15),
        kept in 1..45_usize,
        reason in endings(),
    ) {
        let mut repeats = repeats.into_iter();
        let whole = "[ ( text= a ; maybe= b ; ) ] [ ( text= c ; maybe= d ; ) ] [ ( text= e ; maybe= f ; ) ]";
        let words = whole.split(' ').flat_map(|word| {
            vec![word; if "[;)]".contains(word) { repeats.next().unwrap() } else { 1 }]
        });
        let text = xml(&words.take(kept).collect::<Vec<_>>().join(" "));
        let meant = [("a", "b"), ("c", "d"), ("e", "f")].map(|(text, maybe)| json!({"text": text, "maybe": maybe}));
        for delta in joined(parser(PROMPT), &[&text], reason) {
            if let Piece::ToolCall { arguments, .. } = delta {
                prop_assert!(meant.contains(&serde_json::from_str(&arguments).unwrap()), "{arguments} in {text}");
            }
        }
    }
}
