//! The turns so far, and the prompt that they make with a new message.

use anyhow::{Result, ensure};

use crate::text::chat::{ChatPrompt, Conversation, ConversationError, Message};
use crate::text::llm::Llm;
use crate::util::search::largest;

pub struct Turn {
    pub question: Message,
    pub answer: Message,
}

pub struct History {
    /// The system prompt and the settings.
    pub opening: Conversation,
    pub turns: Vec<Turn>,
}

impl History {
    /// The prompt, and how many of the oldest turns it leaves out to make room for an answer of
    /// `answer_tokens`, or of a quarter of the context if that is less.
    pub fn prompt(
        &self,
        llm: &Llm,
        question: &Message,
        answer_tokens: usize,
    ) -> Result<(ChatPrompt, usize)> {
        let (context, all) = (llm.model.plan().context, self.turns.len());
        let with_last = |turns: usize| {
            let mut conversation = self.opening.clone();
            let kept = self.turns[all - turns..].iter().flat_map(|it| [&it.question, &it.answer]);
            conversation.messages.extend(kept.chain([question]).cloned());
            llm.encode_conversation(conversation, context)
        };
        let length = |chat: &ChatPrompt| chat.prompt.tokens.len();
        match with_last(all) {
            Ok(chat) if length(&chat) + answer_tokens.min(context / 4) <= context => {
                return Ok((chat, 0));
            }
            Ok(_) | Err(ConversationError::TooLong(_) | ConversationError::Prompt(_)) => {}
            Err(error) => return Err(error.into()),
        }
        // Each cut defeats the prefix cache, so one cut makes room for several turns.
        let kept =
            largest(0, all, |turns| with_last(turns).is_ok_and(|it| length(&it) <= context / 2));
        let chat = with_last(kept)?;
        let cause = match self.opening.messages.is_empty() {
            true => "this message alone makes",
            false => "--system and this message make",
        };
        ensure!(
            length(&chat) <= context,
            "{cause} a prompt of {} tokens, and the context holds {context}",
            length(&chat)
        );
        Ok((chat, all - kept))
    }
}
