//! A task on a rank: its rows, and what it needs to start and to finish a span.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use crynux_protocol::job::Job;
use crynux_protocol::mask::TokenMask;
use crynux_protocol::span::{NewBlocks, Span, SpanKind};
use tch::Tensor;

use super::backend::{Backend, Draw, Row, RowSpan};
use super::blocks::BlockStore;
use super::images::PromptPictures;
use super::stage::Stage;
use crate::decoder::{LogitsRecorder, Rules, SampledTokens, TokenConstraints};
use crate::error::{Error, Result};
use crate::nn::copy_of;
use crate::sys::host_memory::i64_values;

pub struct InvariantTask<B: Backend> {
    pub rows: Vec<Row<B::State>>,
    /// Only on a rank that embeds, and only until the prompt has run.
    pub pictures: Option<PromptPictures>,
    rules: Option<Rules>,
    logits_recorder: LogitsRecorder,
    /// A span that waits for its masks, and its logits in the order of a pass.
    held: Option<(Span, Tensor)>,
    /// `[positions, rows]`, for the span that is about to be sampled.
    masks: Vec<TokenMask>,
}

impl<B: Backend> InvariantTask<B> {
    pub fn new(stage: &Stage, backend: &B, sent: &Arc<Job>) -> Result<Self> {
        let job = Rc::new(sent.without_pixels());
        let row = |index| {
            let state = backend.state(stage, &job)?;
            Ok(Row { job: job.clone(), index, blocks: Default::default(), state })
        };
        Ok(Self {
            rows: (0..job.rows).map(row).collect::<Result<_>>()?,
            pictures: PromptPictures::of(stage, sent)?,
            rules: Rules::of(&job, stage.model.vocab, Default::default())
                .filter(|_| stage.shard.samples),
            logits_recorder: LogitsRecorder::of(&job),
            held: None,
            masks: Vec::new(),
        })
    }

    pub fn add_blocks(
        &mut self,
        stage: &Stage,
        store: &mut BlockStore,
        new_blocks: &[NewBlocks],
    ) -> Result<()> {
        for new in new_blocks {
            let row = self.rows.get_mut(new.row).ok_or_else(|| Error::fault("a row is unknown"))?;
            store.extend(stage, &mut row.blocks[new.pool], new)?;
        }
        Ok(())
    }

    pub fn needs_logits(&self, span: &Span) -> bool {
        span.holds_logits || self.logits_recorder.is_enabled(span.kind == SpanKind::Replay)
    }

    /// Keeps a copy of the logits, which the next pass would overwrite.
    pub fn hold(&mut self, span: &Span, logits: &Tensor) -> Result<()> {
        let logits = copy_of(logits)?;
        match self.held.replace((Span { holds_logits: false, ..span.clone() }, logits)) {
            Some(_) => Err(Error::fault("a task has run again before it was sampled")),
            None => Ok(()),
        }
    }

    /// The span and the logits that were held, which are next sampled under `masks`.
    pub fn take_held(&mut self, masks: &[TokenMask]) -> Result<(Span, Tensor)> {
        self.masks = masks.into();
        let fits = |(span, _): &(Span, _)| span.outputs() * self.rows.len() == masks.len();
        self.held.take().filter(fits).ok_or_else(|| Error::fault("the masks fit no held logits"))
    }

    /// Each row's part of the positions of `span` that sample.
    pub fn row_spans(&mut self, span: &Span) -> Vec<RowSpan<'_, B::State>> {
        let (rows, positions) = (self.rows.len(), sampled_positions(span));
        let mut constraints = vec![Vec::new(); rows];
        let mut masks = std::mem::take(&mut self.masks).into_iter();
        let mut rules = self.rules.as_mut().filter(|_| !span.holds_logits);
        for (offset, position) in positions.clone().enumerate() {
            // The first input is in the history already, as the last span's output.
            if let Some(rules) = rules.as_mut().filter(|_| offset > 0) {
                let inputs = span.tokens.iter().skip(offset * rows).take(rows);
                rules.push(&Vec::from_iter(inputs.map(|&token| i64::from(token))));
            }
            for (row, own) in constraints.iter_mut().enumerate() {
                let next = rules.as_ref().map(|rules| rules.next(row, position + 1));
                own.push(TokenConstraints { mask: masks.next(), ..next.unwrap_or_default() });
            }
        }
        let row_spans = self.rows.iter_mut().zip(constraints).map(|(row, constraints)| RowSpan {
            tokens: span.tokens.iter().skip(row.index).step_by(rows).copied().collect(),
            row,
            positions: positions.clone(),
            constraints,
            draw: if span.holds_logits { Draw::Skipped } else { Draw::Recorded },
            has_drafts: span.kind == SpanKind::Verify,
        });
        row_spans.collect()
    }

    /// For drawing a draft at a position of the only row.
    pub fn trial_span(&mut self, position: usize) -> RowSpan<'_, B::State> {
        let constraints = self.rules.as_ref().map(|rules| rules.next(0, position + 1));
        RowSpan {
            row: &mut self.rows[0],
            positions: position..position + 1,
            tokens: Vec::new(),
            constraints: vec![constraints.unwrap_or_default()],
            draw: Draw::Trial,
            has_drafts: false,
        }
    }

    /// An output for each position that sampled. `tokens`, which the device is still copying to the
    /// host, and `logits` have the rows of one position after those of another.
    pub fn outputs(
        &mut self,
        stage: &Stage,
        span: &Span,
        tokens: &Tensor,
        logits: Option<Tensor>,
    ) -> Result<Vec<SampledTokens>> {
        let (rows, is_replay) = (self.rows.len() as i64, span.kind == SpanKind::Replay);
        let rules = self.rules.as_mut().filter(|rules| rules.reads_history());
        // The launcher finds the rejected drafts for itself, so most tasks need not wait.
        let mut rejected = 0;
        if rules.is_some() || self.logits_recorder.is_enabled(is_replay) {
            stage.device.synchronize()?;
            rejected = rejected_drafts(span, tokens);
        }
        let valid = (span.outputs() - rejected) as i64;
        if let Some(rules) = rules {
            rules.forget(rejected);
            rules.push(&Vec::<i64>::try_from(tokens.f_narrow(0, (valid - 1) * rows, rows)?)?);
        }
        let output = |offset: i64| {
            let own = |all: &Tensor| all.f_narrow(0, offset * rows, rows);
            let recorded = match logits.as_ref().filter(|_| offset < valid) {
                Some(logits) => self.logits_recorder.record(&own(logits)?, is_replay)?,
                None => Default::default(),
            };
            Ok(SampledTokens { task: span.task, tokens: own(tokens)?, beams: None, recorded })
        };
        (0..span.outputs() as i64).map(output).collect()
    }
}

fn rejected_drafts(span: &Span, tokens: &Tensor) -> usize {
    let pairs = span.drafts().iter().zip(i64_values(tokens));
    pairs.skip_while(|&(&draft, token)| i64::from(draft) == token).count()
}

fn sampled_positions(span: &Span) -> Range<usize> {
    span.positions.end - span.outputs()..span.positions.end
}
