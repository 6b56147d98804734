//! Tests of prompts and grammars, on a tokenizer with a token for each byte.

mod call_forms;
mod detection;
mod families;
mod grammars;
mod real_templates;
mod rendering;
mod walks;

use crynux_protocol::job::Token;
use serde_json::{Value, json};

use super::render::{Rendered, render};
use super::template::Template;
use super::*;
use crate::text::grammar::{Grammar, GrammarVocabulary};
use crate::text::llm::ChatEncoder;
use crate::text::prompt::{Tokenizer, fixtures};
use crate::text::reply::format::CallFormat;
use crate::text::reply::{ReplyDecoder, ReplyDelta, ReplyParser, ReplyStart, ReplySyntax};

/// Shows any role, and knows nothing of tools, as SmolLM2's does.
const PLAIN: &str = "{% for it in messages %}<{{ it.role }}>{{ it.content }}</end>{% endfor %}\
    {% if add_generation_prompt %}<assistant>{% endif %}";

struct Model {
    tokenizer: Tokenizer,
    format: ChatFormat,
}

impl Model {
    fn new(template: impl Into<Value>, special: &[&str]) -> Self {
        let config =
            json!({"chat_template": template.into(), "additional_special_tokens": special});
        let tokenizer = fixtures::byte_level(config);
        Self { format: ChatFormat::detect(template_of(&tokenizer), &tokenizer), tokenizer }
    }

    /// One that writes this format, whose markers may be special tokens.
    fn writing(calls: &'static CallFormat, is_special: bool) -> Self {
        let think = calls.usual_think();
        let syntax = ReplySyntax { calls, think, ..ReplySyntax::default() };
        let mut model = Self::new(PLAIN, &Vec::from_iter(syntax.markers().filter(|_| is_special)));
        (model.format.calls, model.format.think) = (calls, Some(think));
        model
    }

    fn render(&self, conversation: &Conversation) -> Rendered {
        render(&mut conversation.clone(), template_of(&self.tokenizer), &self.format).unwrap()
    }

    fn prompt(&self, messages: &[Message], tools: &[Tool]) -> String {
        let (messages, tools) = (messages.into(), tools.into());
        self.render(&Conversation { messages, tools, ..Conversation::default() }).text
    }

    fn constrain(
        &self,
        conversation: &Conversation,
        start: ReplyStart,
        may_think: bool,
    ) -> Result<(Grammar, ReplyParser), ConversationError> {
        let size = self.tokenizer.id_limit();
        let vocabulary = GrammarVocabulary::new(&self.tokenizer, size, &[fixtures::EOS]).unwrap();
        let mut syntax = conversation.reply_syntax(&self.format, start);
        let grammar =
            grammar::constrain(conversation, may_think, &mut syntax, &self.tokenizer, &vocabulary)?;
        Ok((grammar, ReplyParser::new(syntax)))
    }

    fn tokens(&self, text: &str) -> Vec<Token> {
        self.tokenizer.encode(text).unwrap().plain
    }

    /// What a client gets of these tokens and EOS.
    fn read(&self, parser: &ReplyParser, tokens: &[Token]) -> Reply {
        let eos = [fixtures::EOS];
        let mut decoder = ReplyDecoder::new(&self.tokenizer, &eos, Some(parser.clone()), [].into());
        let mut reply = Reply::default();
        for delta in tokens.iter().chain(&eos).flat_map(|&token| decoder.push(token).unwrap()) {
            match delta {
                ReplyDelta::Reasoning(text) => reply.reasoning += &text,
                ReplyDelta::Content(text) => reply.content += &text,
                ReplyDelta::ToolCall { name } => reply.calls.push((name, String::new())),
                ReplyDelta::Arguments(text) => reply.calls.last_mut().unwrap().1 += &text,
                ReplyDelta::BrokenCall => panic!("a grammar has allowed a broken call: {reply:?}"),
            }
        }
        reply
    }
}

#[derive(Debug, Default, PartialEq)]
struct Reply {
    reasoning: String,
    content: String,
    /// Names, and the text of their arguments.
    calls: Vec<(String, String)>,
}

fn template_of(tokenizer: &Tokenizer) -> Template<'_> {
    let template = Template::of(ChatEncoder::of(tokenizer)).unwrap();
    Template { now: Default::default(), ..template }
}

fn tool(name: &str, parameters: Value) -> Tool {
    Tool::new(name.into(), Some("Does it.".into()), Some(parameters))
}

fn strict(name: &str, parameters: Value) -> Tool {
    Tool { is_strict: true, ..tool(name, parameters) }
}

fn system(text: &str) -> Message {
    Message::text(Role::System, text)
}

fn user(text: &str) -> Message {
    Message::text(Role::User, text)
}

fn assistant(text: &str) -> Message {
    Message::text(Role::Assistant, text)
}

fn call(id: &str, name: &str, arguments: Value) -> ToolCall {
    ToolCall { id: Some(id.into()), name: name.into(), arguments }
}

fn calling(calls: impl Into<Vec<ToolCall>>) -> Message {
    Message { calls: calls.into(), ..Message::new(Role::Assistant, []) }
}

fn result(id: &str, text: &str) -> Message {
    Message { call_id: Some(id.into()), ..Message::text(Role::Tool, text) }
}
