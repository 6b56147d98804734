//! Rows as the kernels see them. A graph reads them from one fixed table, so it holds no task's
//! address.

use std::ops::Range;

use crynux_protocol::job::{Job, LogitOffsets, SamplingFilters};
use crynux_protocol::plan::Pool;
use crynux_protocol::step::{BATCH_ROWS, PAGE_TOKENS};
use tch::{Kind, Tensor};

use super::abi::Sequence;
use super::linear_attention::UnconfirmedUpdates;
use crate::decoder::TokenConstraints;
use crate::device::Device;
use crate::error::Result;
use crate::numerics::invariant::backend::{Draw, Row, RowSpan};
use crate::sys::cuda::Stream;
use crate::sys::kernel::Address;

const PAGED_POOLS: [Pool; 2] = [Pool::Pages, Pool::WindowPages];
/// The driver queues a copy of 64 KiB from pageable memory at once. For more, it may wait for the card.
const WORDS_PER_COPY: usize = (64 << 10) / size_of::<u32>();
const FIRST_COUNTS: i64 = 256;

pub struct RowState {
    token_state: Tensor,
    seen: Option<Tensor>,
    /// The kernel's `TokenCount`s, with room for every token so far to be a new one.
    counts: Option<Tensor>,
    /// The kernel's `TokenBias`es.
    biases: Option<Tensor>,
    /// The addresses of the row's pages, and how many are listed, for each of [`PAGED_POOLS`].
    page_tables: [(Tensor, usize); 2],
    mrope_positions: Option<Tensor>,
    pub unconfirmed: Option<UnconfirmedUpdates>,
}

impl RowState {
    pub fn new(device: Device, job: &Job, vocab: usize) -> Result<Self> {
        let seen = job
            .sampling
            .repetition_penalty
            .map(|_| crate::decoder::seen_tokens_mask(&job.prompt, vocab, device));
        let pages = job.cached_positions().div_ceil(PAGE_TOKENS) as i64;
        let page_table = || Tensor::f_empty([pages], (Kind::Int64, device.torch()));
        let mrope_positions = job.images.as_ref().and_then(|images| images.positions.as_ref());
        let mrope_positions =
            mrope_positions.map(|all| device.upload(all.prompt.as_flattened().iter().copied()));
        let offsets = &job.sampling.offsets;
        let counts = || Tensor::f_zeros([FIRST_COUNTS], (Kind::Int64, device.torch()));
        let entry =
            |&(token, bias): &(u32, f32)| i64::from(bias.to_bits()) << 32 | i64::from(token);
        let biases = || device.upload(offsets.bias.iter().map(entry));
        Ok(Self {
            counts: offsets.counts_tokens().then(counts).transpose()?,
            biases: (!offsets.bias.is_empty()).then(biases).transpose()?,
            token_state: device.upload([0; 3].iter().chain(eos_tokens(job)).copied())?,
            seen: seen.transpose()?,
            page_tables: [(page_table()?, 0), (page_table()?, 0)],
            mrope_positions: mrope_positions.transpose()?,
            unconfirmed: None,
        })
    }
}

/// A single row ends when its task does, so it is never padded and needs no EOS tokens.
fn eos_tokens(job: &Job) -> &[u32] {
    if job.rows > 1 { &job.eos_tokens } else { &[] }
}

pub struct SequenceTable {
    device: Device,
    stream: Stream,
    sequences: Tensor,
    /// The tokens that the sequences' constraints name.
    constrained_tokens: Option<Tensor>,
    /// Their masks, one after another.
    masks: Option<Tensor>,
    vocab: usize,
}

impl SequenceTable {
    pub fn new(device: Device, stream: Stream, vocab: usize) -> Result<Self> {
        let bytes = (BATCH_ROWS * size_of::<Sequence>()) as i64;
        Ok(Self {
            device,
            stream,
            constrained_tokens: None,
            masks: None,
            vocab,
            sequences: Tensor::f_empty([bytes], (Kind::Uint8, device.torch()))?,
        })
    }

    pub fn address(&self) -> Address {
        Address::of(&self.sequences)
    }

    /// Queues a copy of a prompt's row behind the work that still reads the table.
    pub fn write_chunk(&mut self, row: &mut Row<RowState>, positions: &Range<usize>) -> Result<()> {
        self.stream.write(&self.sequences, 0, &[self.describe(row, positions)?])
    }

    /// The same for a decode pass, which has a sequence for each position, padded to `rows`.
    pub fn write_spans(&mut self, spans: &mut [RowSpan<RowState>], rows: usize) -> Result<()> {
        let constraints = spans.iter().flat_map(|span| &span.constraints);
        let named =
            Vec::from_iter(constraints.flat_map(|it| it.forced.iter().chain(&it.banned)).copied());
        self.constrained_tokens =
            (!named.is_empty()).then(|| self.device.upload(named)).transpose()?;

        let mut masks = self.write_masks(spans)?.into_iter();

        let (mut sequences, mut next_named) = (Vec::with_capacity(rows), 0);
        for RowSpan { row, positions, tokens, constraints, draw, has_drafts } in spans {
            let sequence = self.describe(row, positions)?;
            for (offset, TokenConstraints { mask, forced, banned }) in
                constraints.iter().enumerate()
            {
                let (named, position) =
                    (self.constrained_tokens.as_ref(), positions.start + offset);
                let unconfirmed = row.state.unconfirmed.as_ref().filter(|_| *has_drafts);
                sequences.push(Sequence {
                    position: position as i32,
                    rope_position: row.job.positions_at(position)[0] as i32,
                    input_token: tokens.get(offset).map_or(-1, |&token| token as i32),
                    constrained_tokens: named
                        .map_or(Address::NULL, |all| Address::of_element(all, next_named)),
                    forced_count: forced.len() as i32,
                    banned_count: banned.len() as i32,
                    mask: mask.as_ref().and_then(|_| masks.next()).unwrap_or(Address::NULL),
                    holds_logits: (*draw == Draw::Skipped).into(),
                    is_trial: (*draw == Draw::Trial).into(),
                    has_drafts: (*has_drafts).into(),
                    state_updates: unconfirmed.map_or(Address::NULL, |it| it.address()),
                    ..sequence
                });
                next_named += forced.len() + banned.len();
            }
        }
        sequences.resize(rows, Sequence { is_padding: 1, ..Sequence::default() });
        self.stream.write(&self.sequences, 0, &sequences)
    }

    /// Queues a copy of the spans' masks, and returns where each will be.
    fn write_masks(&mut self, spans: &[RowSpan<RowState>]) -> Result<Vec<Address>> {
        let masks = spans.iter().flat_map(|span| &span.constraints).flat_map(|it| &it.mask);
        let words = Vec::from_iter(masks.map(|mask| mask.words(self.vocab))).concat();
        self.masks = None;
        if words.is_empty() {
            return Ok(Vec::new());
        }
        let all = Tensor::f_empty([words.len() as i64], (Kind::Int, self.device.torch()))?;
        for (index, part) in words.chunks(WORDS_PER_COPY).enumerate() {
            self.stream.write(&all, index * WORDS_PER_COPY, part)?;
        }
        let (all, starts) =
            (self.masks.insert(all), (0..words.len()).step_by(self.vocab.div_ceil(32)));
        Ok(starts.map(|start| Address::of_element(all, start)).collect())
    }

    /// The row at the last of `positions`, with no input and no constraints.
    fn describe(&self, row: &mut Row<RowState>, positions: &Range<usize>) -> Result<Sequence> {
        let recurrent_state = row.recurrent_state().map_or(Address::NULL, Address::of);
        let Row { job, index, blocks, state } = row;
        for (pool, (table, listed)) in PAGED_POOLS.into_iter().zip(&mut state.page_tables) {
            let new_pages = blocks[pool][*listed..].iter().map(Option::as_deref);
            let addresses =
                Vec::from_iter(new_pages.map(|page| page.map_or(Address::NULL, Address::of)));
            self.stream.write(table, *listed, &addresses)?;
            *listed = blocks[pool].len();
        }
        let [pages, window_pages] =
            state.page_tables.each_ref().map(|(table, _)| Address::of(table));

        let entries = 1 + (positions.end + 1).saturating_sub(job.prompt.len()) as i64;
        if let Some(counts) = &mut state.counts
            && counts.size1()? < entries
        {
            *counts = counts.f_constant_pad_nd([0, entries])?;
        }

        let LogitOffsets { presence_penalty, frequency_penalty, bias } = &job.sampling.offsets;
        // In full, so that a new filter cannot be left out.
        let SamplingFilters { temperature, top_k, top_p, min_p, typical_p } =
            job.sampling.draw.unwrap_or_default();
        Ok(Sequence {
            pages,
            window_pages,
            state: Address::of(&state.token_state),
            seen: Address::or_null(&state.seen),
            counts: Address::or_null(&state.counts),
            biases: Address::or_null(&state.biases),
            bias_count: bias.len() as i32,
            presence_penalty: *presence_penalty,
            frequency_penalty: *frequency_penalty,
            seed: job.seed,
            position: positions.end as i32 - 1,
            first: positions.start as i32,
            last: positions.end as i32 - 1,
            index: *index as i32,
            pad_token: job.pad_token as i32,
            eos_count: eos_tokens(job).len() as i32,
            draws: job.sampling.draw.is_some().into(),
            top_k: top_k.map_or(0, |k| i32::try_from(k).unwrap_or(0)),
            penalty: job.sampling.repetition_penalty.unwrap_or(1.0) as f32,
            temperature: temperature.unwrap_or(1.0) as f32,
            top_p: top_p.unwrap_or(1.0) as f32,
            min_p: min_p.unwrap_or(0.0) as f32,
            typical_p: typical_p.unwrap_or(1.0) as f32,
            recurrent_state,
            mrope_positions: Address::or_null(&state.mrope_positions),
            uses_long_rope: job.uses_long_rope.into(),
            ..Sequence::default()
        })
    }
}
