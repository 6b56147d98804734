//! Simulated ranks, which check every step that they are sent.
//!
//! A position's keys and values, and the state after it, are one hash of all that they depend on.
//! So a block that is stale, another task's, or made by the other arithmetic is noticed when read.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use crynux_protocol::draft::{DraftRequest, KEPT_HIDDEN_STATES, MAX_DRAFTING_TASKS};
use crynux_protocol::mask::{TaskMasks, TokenMask};
use crynux_protocol::plan::{PerPool, Pool};
use crynux_protocol::span::{BlockId, NewBlocks, Span, SpanKind};

use super::*;

pub struct Ranks {
    limits: SchedulerLimits,
    pub tasks: BTreeMap<TaskId, RankTask>,
    /// A state is cell 0 of its block.
    memory: PerPool<HashMap<BlockId, [u64; PAGE_TOKENS]>>,
    /// Whether the drafter is right about a step's token.
    pub is_draft_right: fn(usize) -> bool,
    pub checks_masks: bool,
}

pub struct RankTask {
    pub job: Job,
    steps: usize,
    /// How many positions' logits wait for their masks.
    held: usize,
    rows: Vec<Row>,
    /// How many of the last span's outputs are still to come: first valid ones, then the rest.
    valid: usize,
    rejected: usize,
    /// Whether the rows' last tokens are on the device. A span with drafts may leave others.
    has_tokens: bool,
    /// The position of the next token that the drafter must be given.
    drafter_position: usize,
}

#[derive(Clone)]
struct Row {
    /// The hash of each position so far, and of the whole prompt from the start.
    hashes: Vec<u64>,
    tables: PerPool<HashMap<usize, BlockId>>,
}

fn push_hash(hashes: &mut Vec<u64>, token: Token, is_prompt: bool) {
    let mut hasher = DefaultHasher::new();
    (hashes.last(), token, is_prompt).hash(&mut hasher);
    hashes.push(hasher.finish());
}

impl RankTask {
    fn new(job: &Job) -> Self {
        let mut hashes = Vec::new();
        job.prompt.iter().for_each(|&token| push_hash(&mut hashes, token, true));
        let rows = vec![Row { hashes, tables: Default::default() }; job.rows];
        let (steps, held, valid, rejected, has_tokens) = Default::default();
        let (job, drafter_position) = (job.clone(), job.prompt.len());
        Self { job, steps, held, rows, valid, rejected, has_tokens, drafter_position }
    }

    fn tokens(&self, step: usize) -> Vec<Token> {
        (0..self.job.rows).map(|row| token(self.job.seed, row, step)).collect()
    }

    fn sample(&mut self, task: TaskId) -> TaskOutput {
        if self.valid == 0 && self.rejected > 0 {
            self.rejected -= 1;
            return TaskOutput { task, ..TaskOutput::default() };
        }
        self.valid = self.valid.saturating_sub(1);
        assert!(self.steps < self.job.max_new_tokens, "the cache has no room for this step");
        self.steps += 1;
        TaskOutput {
            task,
            tokens: Some(self.tokens(self.steps - 1)),
            digest: Some([self.steps as u8; 32]),
            logits: vec![self.steps as u8],
            ..TaskOutput::default()
        }
    }

    fn hold(&mut self, holds_logits: bool, positions: usize) {
        assert_eq!((holds_logits, self.held), (self.job.sampling.is_masked, 0));
        self.held = if holds_logits { positions } else { 0 };
    }

    /// A mask must be the one for its row's history, or in a replay allow just the known token.
    fn check_masks(&mut self, TaskMasks { positions, masks, .. }: &TaskMasks) {
        assert_eq!([*positions, masks.len()], [self.held, self.held * self.job.rows]);
        for (index, mask) in masks[..masks.len() - self.rejected].iter().enumerate() {
            let (step, row) = (self.steps + index / self.job.rows, index % self.job.rows);
            let history = Vec::from_iter((0..step).map(|step| token(self.job.seed, row, step)));
            assert!(
                history.iter().any(|token| self.job.eos_tokens.contains(token))
                    || *mask == TokenMask::from_words(&[masks::mask_after(&history)])
                    || *mask == TokenMask::Only(vec![token(self.job.seed, row, step)])
            );
        }
    }

    fn add_blocks(&mut self, paging: &Paging, new_blocks: &[NewBlocks]) {
        for new in new_blocks {
            assert!(new.blocks.iter().all(|&id| (id as usize) < paging.blocks[new.pool]));
            self.rows[new.row].tables[new.pool].extend((new.first..).zip(new.blocks.clone()));
        }
    }

    /// The drafter must get every token once, after the model has run the one before it.
    fn draft(&mut self, request: &DraftRequest, is_right: fn(usize) -> bool) -> Option<TaskOutput> {
        let DraftRequest { task, first, ref tokens, count, .. } = *request;
        let (prompt, end) = (self.job.prompt.len(), first + tokens.len());
        assert_eq!((first, self.job.rows), (self.drafter_position, 1));
        assert!(!tokens.is_empty() && end - 1 <= self.rows[0].hashes.len());
        assert!((first..end).map(|it| token(self.job.seed, 0, it - prompt)).eq(tokens.clone()));
        assert!(self.rows[0].tables[Pool::Pages].contains_key(&((end + count - 2) / PAGE_TOKENS)));
        self.drafter_position = end;
        let draft = |step| token(self.job.seed, 0, step) + Token::from(!is_right(step));
        let tokens = Some((end - prompt..).take(count).map(draft).collect());
        (count > 0).then_some(TaskOutput { task, tokens, ..TaskOutput::default() })
    }

    fn rows_of(&self, span: &Span) -> &[Row] {
        if span.is_prompt() { &self.rows[..1] } else { &self.rows }
    }
}

impl Ranks {
    pub fn new(limits: SchedulerLimits) -> Self {
        let is_draft_right = |step| step % 7 != 3;
        Self {
            limits,
            tasks: BTreeMap::new(),
            memory: Default::default(),
            is_draft_right,
            checks_masks: true,
        }
    }

    pub fn run(&mut self, work: &Work) -> Vec<TaskOutput> {
        if let Some(job) = work.job() {
            assert!(self.tasks.insert(work.tasks()[0], RankTask::new(job)).is_none());
        }
        match (work, self.limits.kv_cache) {
            (Work::Prefill { task, job }, KvCacheBudget::Contiguous { tokens }) => {
                self.tasks.get_mut(task).unwrap().hold(job.sampling.is_masked, 1);
                let jobs = self.tasks.values().map(|task| &task.job);
                assert!(jobs.map(|job| job.rows * job.cached_positions()).sum::<usize>() <= tokens);
            }
            (Work::Decode(input), KvCacheBudget::Contiguous { .. }) => {
                let task = self.tasks.get_mut(&input.task).unwrap();
                task.hold(input.holds_logits, 1);
                assert_eq!(
                    input.tokens,
                    self.limits.is_pipelined().then(|| task.tokens(task.steps - 1))
                );
            }
            (Work::Admit { .. }, KvCacheBudget::Paged(_)) => {}
            (Work::Spans(spans), KvCacheBudget::Paged(paging)) => {
                let size = |it: &Span| it.positions.len() * self.tasks[&it.task].rows_of(it).len();
                let most = if spans[0].is_prompt() { paging.chunk_tokens } else { BATCH_ROWS };
                assert!(spans.iter().map(size).sum::<usize>() <= most);
                // A pass writes all its positions before it reads any.
                spans.iter().for_each(|span| self.write(&paging, span));
                spans.iter().for_each(|span| self.read(&paging, span));
            }
            (Work::Draft(requests), KvCacheBudget::Paged(paging)) => {
                assert!(self.limits.drafter.is_some());
                assert!(work.output_tasks().len() <= MAX_DRAFTING_TASKS);
                let outputs = requests.iter().filter_map(|request| {
                    let task = self.tasks.get_mut(&request.task).unwrap();
                    task.add_blocks(&paging, &request.new_blocks);
                    task.draft(request, self.is_draft_right)
                });
                return outputs.collect();
            }
            (Work::Copy(copies), KvCacheBudget::Paged(_)) => {
                for copy in copies {
                    let contents = self.memory[copy.pool][&copy.from];
                    self.memory[copy.pool].insert(copy.to, contents);
                }
            }
            (Work::Sample(all), _) => {
                for masks in all.iter().filter(|_| self.checks_masks) {
                    self.tasks.get_mut(&masks.task).unwrap().check_masks(masks);
                }
                all.iter().for_each(|it| self.tasks.get_mut(&it.task).unwrap().held = 0);
            }
            (Work::Release(task), _) => assert!(self.tasks.remove(task).is_some()),
            _ => panic!("{work:?} is for another kind of model"),
        }
        work.output_tasks()
            .into_iter()
            .map(|id| self.tasks.get_mut(&id).unwrap().sample(id))
            .collect()
    }

    fn write(&mut self, paging: &Paging, span: &Span) {
        let task = self.tasks.get_mut(&span.task).unwrap();
        task.hold(span.holds_logits, span.outputs());
        task.add_blocks(paging, &span.new_blocks);
        if span.is_prompt() {
            assert!(span.positions.start.is_multiple_of(PAGE_TOKENS) && span.tokens.is_empty());
        } else {
            assert_eq!(span.positions.start, task.job.prompt.len() + task.steps - 1);
            let steps = (task.steps - 1..).take(span.positions.len());
            let inputs = Vec::from_iter(steps.flat_map(|step| task.tokens(step)));
            let right = span.tokens.iter().zip(&inputs).take_while(|(one, other)| one == other);
            task.rejected = span.tokens.len() - right.count();
            task.valid = span.outputs() - task.rejected;
            assert!(task.rejected <= span.drafts().len());
            assert!(span.positions.end <= task.job.cached_positions());
            let is_on_device = task.has_tokens && !self.limits.is_pipelined();
            assert!(span.tokens.len() == inputs.len() || span.tokens.is_empty() && is_on_device);
            let is_head = self.limits.drafter == Some(DrafterKind::PredictionHead);
            let kept = span.positions.end + 1 - task.drafter_position;
            assert!(!is_head || task.job.rows > 1 || kept <= KEPT_HIDDEN_STATES);
            let inputs = if span.tokens.is_empty() { &inputs } else { &span.tokens };
            task.rows.iter_mut().for_each(|row| row.hashes.truncate(span.positions.start));
            for (row, &input) in (0..task.job.rows).cycle().zip(inputs) {
                push_hash(&mut task.rows[row].hashes, input, false);
            }
        }
        task.has_tokens = span.kind != SpanKind::Verify;
        for Row { hashes, tables } in task.rows_of(span) {
            for pool in Pool::ALL.into_iter().filter(|&pool| paging.blocks[pool] > 0) {
                let rejected = if pool == Pool::States { task.rejected } else { 0 };
                for position in span.positions.start..span.positions.end - rejected {
                    let at = if pool == Pool::States { 0 } else { position };
                    let block = self.memory[pool].entry(tables[pool][&(at / PAGE_TOKENS)]);
                    let cell = &mut block.or_insert([0; PAGE_TOKENS])[at % PAGE_TOKENS];
                    if pool == Pool::States && position > 0 {
                        assert_eq!(*cell, hashes[position - 1], "the state before {position}");
                    }
                    *cell = hashes[position];
                }
            }
        }
    }

    fn read(&self, paging: &Paging, span: &Span) {
        for Row { hashes, tables } in self.tasks[&span.task].rows_of(span) {
            let windows = [(Pool::Pages, None), (Pool::WindowPages, paging.window)];
            for (pool, window) in windows.into_iter().filter(|&(pool, _)| paging.blocks[pool] > 0) {
                let first = window.map_or(0, |it| (span.positions.start + 1).saturating_sub(it));
                for page in first / PAGE_TOKENS..span.positions.end.div_ceil(PAGE_TOKENS) {
                    let start = page * PAGE_TOKENS;
                    let expected = &hashes[start..span.positions.end.min(start + PAGE_TOKENS)];
                    let cells = &self.memory[pool][&tables[pool][&page]];
                    assert!(cells.starts_with(expected), "page {page} of {pool:?}");
                }
            }
        }
    }
}
