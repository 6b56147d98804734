//! Takes the harmony format's headers out of a history, since its template refuses them. Clients
//! send them back from servers that do not parse replies.

use crate::text::chat::{Message, Part, Role};
use crate::text::reply::format::{HARMONY, HARMONY_THINK};
use crate::text::reply::{ReplyDelta, ReplyEnd, ReplyParser, ReplyStart, ReplySyntax};

pub(super) fn remove_headers(message: &mut Message) {
    if message.role != Role::Assistant {
        return;
    }
    let mut thoughts =
        Vec::from_iter(
            message.reasoning.take().into_iter().flat_map(|text| {
                split(&text, ReplyStart::MidReasoning).map_or(vec![text], Vec::from)
            }),
        );
    for part in &mut message.content {
        if let Some([reasoning, content]) =
            part.as_text().and_then(|text| split(text, ReplyStart::MidAnswer))
        {
            thoughts.push(reasoning);
            *part = Part::Text(content);
        }
    }
    thoughts.into_iter().filter(|it| !it.is_empty()).for_each(|it| message.add_reasoning(it));
}

/// The reasoning and the content of a text with the header of either.
fn split(text: &str, start: ReplyStart) -> Option<[String; 2]> {
    text.find(&HARMONY_THINK.opening()).or(text.find(HARMONY_THINK.answer))?;
    let syntax =
        ReplySyntax { calls: &HARMONY, think: &HARMONY_THINK, start, ..Default::default() };
    let (mut parser, mut texts) = (ReplyParser::new(syntax), [String::new(), String::new()]);
    for delta in [parser.push(text), parser.finish(ReplyEnd::Eos)].concat() {
        match delta {
            ReplyDelta::Reasoning(text) => texts[0] += &text,
            ReplyDelta::Content(text) => texts[1] += &text,
            // Without tools, a call is content.
            _ => {}
        }
    }
    Some(texts)
}
