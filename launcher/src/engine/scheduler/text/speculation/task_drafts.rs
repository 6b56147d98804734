//! One task's sources of drafts, and the drafts that it has on the ranks.

use crynux_protocol::job::{Job, Token};

use super::super::token_log::TokenLog;
use super::lengths::{Offer, Source};
use super::lookup::Lookup;
use super::source::{DraftSource, RankDrafter, Script, Text};
use crate::engine::DraftCounts;

pub struct TaskDrafts {
    /// It is copied only once the task may draft.
    text: Text,
    in_launcher: Box<dyn DraftSource>,
    /// `None` for a task with a script.
    on_ranks: Option<RankDrafter>,
    /// How many generated tokens the ranks' drafter has been sent in this run.
    pub sent_to_drafter: usize,
    /// Whether the ranks are drafting for the task's batch.
    pub awaits_drafter: bool,
    /// The length of its last span, if that had drafts.
    pub unconfirmed_positions: usize,
    check: Option<Check>,
}

/// The drafts of a span whose outputs have not all come.
struct Check {
    source: Source,
    drafts: Vec<Token>,
    accepted: usize,
}

impl TaskDrafts {
    pub fn new(script: Option<Vec<Token>>) -> Self {
        let (in_launcher, on_ranks): (Box<dyn DraftSource>, _) = match script {
            Some(tokens) => (Box::new(Script::new(tokens)), None),
            None => (Box::new(Lookup::default()), Some(RankDrafter::default())),
        };
        let (text, sent_to_drafter, awaits_drafter, unconfirmed_positions, check) =
            Default::default();
        Self {
            text,
            in_launcher,
            on_ranks,
            sent_to_drafter,
            awaits_drafter,
            unconfirmed_positions,
            check,
        }
    }

    fn source(&mut self, source: Source) -> Option<(&mut dyn DraftSource, &Text)> {
        match source {
            Source::Launcher => Some((&mut *self.in_launcher, &self.text)),
            Source::Ranks => Some((self.on_ranks.as_mut()?, &self.text)),
        }
    }

    /// What each of `sources` could draft after the tokens that are known, up to `limit` drafts.
    pub fn offers(
        &mut self,
        (job, log): (&Job, &TokenLog),
        sources: &[Source],
        limit: usize,
    ) -> Vec<Offer> {
        if self.text.tokens.is_empty() {
            self.text = Text { tokens: job.prompt.clone(), prompt_length: job.prompt.len() };
        }
        let new_steps = self.text.tokens.len() - job.prompt.len()..log.steps();
        self.text.tokens.extend(new_steps.map(|step| log.tokens(step)[0]));
        let offers = sources.iter().filter_map(|&source| {
            let (own, text) = self.source(source)?;
            let mut chances = own.chances(text);
            chances.truncate(limit);
            Some(Offer { source, chances, is_ready: own.is_ready() })
        });
        offers.collect()
    }

    pub fn drafts(&mut self, source: Source, count: usize) -> Vec<Token> {
        self.source(source).map_or(Vec::new(), |(source, text)| source.drafts(text, count))
    }

    pub fn on_drafted(&mut self, drafts: Vec<Token>) {
        let Some(drafter) = &mut self.on_ranks else { return };
        if drafts.is_empty() {
            drafter.on_checked(DraftCounts::default());
        }
        drafter.delivered = Some(drafts);
    }

    /// Takes the drafts of the task's next span, which may be none.
    pub fn on_span_sent(&mut self, drafts: Option<(Source, Vec<Token>)>) {
        self.on_ranks.iter_mut().for_each(|drafter| drafter.delivered = None);
        self.unconfirmed_positions = drafts.as_ref().map_or(0, |(_, drafts)| 1 + drafts.len());
        self.check = drafts.map(|(source, drafts)| Check { source, drafts, accepted: 0 });
    }

    /// The drafts that have been sent, and not yet compared with a token.
    pub fn unchecked(&self) -> &[Token] {
        self.check.as_ref().map_or(&[], |check| &check.drafts[check.accepted..])
    }

    /// Compares a new token with its draft. Returns the counts if that ends the span's check.
    pub fn on_token(&mut self, token: Token, is_last: bool) -> Option<DraftCounts> {
        let check = self.check.as_mut()?;
        let is_right = check.drafts[check.accepted] == token;
        check.accepted += usize::from(is_right);
        if is_right && check.accepted < check.drafts.len() && !is_last {
            return None;
        }
        let Check { source, drafts, accepted } = self.check.take()?;
        let counts =
            DraftCounts { drafted_tokens: drafts.len() as u64, accepted_tokens: accepted as u64 };
        self.source(source)?.0.on_checked(counts);
        Some(counts)
    }

    /// The ranks have dropped the task.
    pub fn rewind(&mut self) {
        self.on_span_sent(None);
        (self.sent_to_drafter, self.awaits_drafter) = (0, false);
    }
}
