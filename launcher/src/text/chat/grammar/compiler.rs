//! Compiles a reply's grammar. A tool that is not strict gives up its schema if that is in the way.

use std::collections::HashSet;

use super::call::CallWriter;
use super::lark::{Lark, Rule};
use super::reply::ReplyShape;
use crate::text::chat::{Conversation, ConversationError, Tool};
use crate::text::grammar::{Grammar, GrammarError, GrammarVocabulary};
use crate::text::reply::ReplySyntax;

pub(super) struct Compiler<'a> {
    pub conversation: &'a Conversation,
    pub shape: ReplyShape<'a>,
    pub syntax: &'a ReplySyntax,
    pub lark: &'a Lark,
    pub vocabulary: &'a GrammarVocabulary,
}

impl Compiler<'_> {
    /// The grammar, and the names of the tools whose schemas it enforces.
    pub fn compile<'t>(
        &self,
        tools: &[&'t Tool],
    ) -> Result<(Grammar, HashSet<&'t str>), ConversationError> {
        let mut writer = CallWriter::new(self.syntax.calls, self.lark, self.shape.json.is_some());
        let calls = tools.iter().map(|tool| self.rule_of(tool, &mut writer));
        let mut calls = calls.collect::<Result<Vec<_>, _>>()?;

        let mut grammar = self.attempt(self.shape, &calls);
        if matches!(grammar, Err(GrammarError::Invalid(_))) && !calls.is_empty() {
            self.relax_faulty(&mut calls, &writer)?;
            grammar = self.attempt(self.shape, &calls);
        }
        // Schemas that compile alone may be too much together.
        if grammar.is_err() && calls.iter().any(|call| call.is_enforced && !call.tool.is_strict) {
            for call in calls.iter_mut().filter(|call| !call.tool.is_strict) {
                *call = CallRule::any_arguments(call.tool, &writer)?;
            }
            grammar = self.attempt(self.shape, &calls);
        }
        let grammar = grammar.map_err(|error| match calls.is_empty() {
            true => self.conversation.grammar_error(error),
            false => ConversationError::Tools(format!("with all tools together, {error}")),
        })?;
        let enforced = calls.iter().filter(|call| call.is_enforced);
        Ok((grammar, enforced.map(|call| call.tool.name()).collect()))
    }

    /// A schema also fixes the order of the keys, so it applies only where it was asked for.
    fn rule_of<'t>(
        &self,
        tool: &'t Tool,
        writer: &mut CallWriter,
    ) -> Result<CallRule<'t>, ConversationError> {
        if !tool.is_strict && !self.conversation.forces_call() {
            return CallRule::any_arguments(tool, writer);
        }
        match writer.enforced(tool) {
            Ok(rule) => Ok(CallRule { tool, rule, is_enforced: true }),
            Err(error) => CallRule::relaxed(tool, error, writer),
        }
    }

    /// Some faults show only in compiling, so this tries the parts one by one.
    fn relax_faulty(
        &self,
        calls: &mut [CallRule],
        writer: &CallWriter,
    ) -> Result<(), ConversationError> {
        if self.shape.json.is_some() {
            self.attempt(self.shape, &[]).map_err(|it| self.conversation.grammar_error(it))?;
        }
        let alone = ReplyShape { json: None, allows_text: false, ..self.shape };
        for call in calls.iter_mut().filter(|call| call.is_enforced) {
            if let Err(error) = self.attempt(alone, std::slice::from_ref(call)) {
                *call = CallRule::relaxed(call.tool, error, writer)?;
            }
        }
        Ok(())
    }

    fn attempt(&self, shape: ReplyShape, calls: &[CallRule]) -> Result<Grammar, GrammarError> {
        let rules: Vec<_> = calls.iter().map(|call| &call.rule).collect();
        Grammar::compile(self.vocabulary, &shape.write(&rules, self.syntax, self.lark))
    }
}

struct CallRule<'t> {
    tool: &'t Tool,
    rule: Rule,
    /// Whether the rule follows the tool's schema, and not just any object.
    is_enforced: bool,
}

impl<'t> CallRule<'t> {
    fn any_arguments(tool: &'t Tool, writer: &CallWriter) -> Result<Self, ConversationError> {
        let rule = writer.with_any_arguments(tool).map_err(|error| refusal(tool, error))?;
        Ok(Self { tool, rule, is_enforced: false })
    }

    /// For a tool whose schema has this `error`. A strict one is refused.
    fn relaxed(
        tool: &'t Tool,
        error: GrammarError,
        writer: &CallWriter,
    ) -> Result<Self, ConversationError> {
        if tool.is_strict { Err(refusal(tool, error)) } else { Self::any_arguments(tool, writer) }
    }
}

fn refusal(tool: &Tool, error: GrammarError) -> ConversationError {
    ConversationError::Tools(format!("tool `{}`: {error}", tool.name()))
}
