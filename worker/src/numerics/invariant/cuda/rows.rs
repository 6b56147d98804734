//! Rows as the kernels see them. A graph reads them from one fixed table, so it holds no task's
//! address.

use crynux_protocol::job::{Job, SamplingFilters};
use crynux_protocol::step::{BATCH_ROWS, PAGE_TOKENS};
use tch::{Kind, Tensor};

use super::abi::Sequence;
use crate::decoder::TokenConstraints;
use crate::device::Device;
use crate::error::Result;
use crate::numerics::invariant::backend::Row;
use crate::sys::cuda::Stream;
use crate::sys::kernel::Address;

pub struct RowState {
    token_state: Tensor,
    seen: Option<Tensor>,
    page_table: Tensor,
    listed_pages: usize,
    constrained_tokens: Option<Tensor>,
    mrope_positions: Option<Tensor>,
}

impl RowState {
    pub fn new(device: Device, job: &Job, vocab: usize) -> Result<Self> {
        let seen = job
            .sampling
            .repetition_penalty
            .map(|_| crate::decoder::seen_tokens_mask(&job.prompt, vocab, device));
        let pages = job.cached_positions().div_ceil(PAGE_TOKENS) as i64;
        let mrope_positions = job.images.as_ref().and_then(|images| images.positions.as_ref());
        let mrope_positions =
            mrope_positions.map(|all| device.upload(all.prompt.as_flattened().iter().copied()));
        Ok(Self {
            token_state: device.upload([0, 0].iter().chain(eos_tokens(job)).copied())?,
            seen: seen.transpose()?,
            page_table: Tensor::f_empty([pages], (Kind::Int64, device.torch()))?,
            listed_pages: 0,
            constrained_tokens: None,
            mrope_positions: mrope_positions.transpose()?,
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
}

impl SequenceTable {
    pub fn new(device: Device, stream: Stream) -> Result<Self> {
        let bytes = (BATCH_ROWS * size_of::<Sequence>()) as i64;
        Ok(Self {
            device,
            stream,
            sequences: Tensor::f_empty([bytes], (Kind::Uint8, device.torch()))?,
        })
    }

    pub fn address(&self) -> Address {
        Address::of(&self.sequences)
    }

    /// Queues a copy of the rows behind the work that still reads the last ones.
    pub fn write(&self, rows: &mut [&mut Row<RowState>]) -> Result<()> {
        let sequences =
            rows.iter_mut().map(|row| self.describe(row)).collect::<Result<Vec<_>>>()?;
        self.stream.write(&self.sequences, 0, &sequences)
    }

    fn describe(&self, row: &mut Row<RowState>) -> Result<Sequence> {
        let Row { job, state, constraints: TokenConstraints { forced, banned }, .. } = row;
        let new_pages: Vec<_> =
            row.pages[state.listed_pages..].iter().map(|page| Address::of(&page.tensor)).collect();
        self.stream.write(&state.page_table, state.listed_pages, &new_pages)?;
        state.listed_pages = row.pages.len();
        let is_constrained = !forced.is_empty() || !banned.is_empty();
        state.constrained_tokens = is_constrained
            .then(|| self.device.upload(forced.iter().chain(&*banned).copied()))
            .transpose()?;

        // In full, so that a new filter cannot be left out.
        let SamplingFilters { temperature, top_k, top_p, min_p, typical_p } =
            job.sampling.draw.unwrap_or_default();
        Ok(Sequence {
            pages: Address::of(&state.page_table),
            state: Address::of(&state.token_state),
            seen: Address::or_null(&state.seen),
            constrained_tokens: Address::or_null(&state.constrained_tokens),
            seed: job.seed,
            position: row.position as i32,
            index: row.index as i32,
            input_token: row.input_token.map_or(-1, |token| token as i32),
            pad_token: job.pad_token as i32,
            eos_count: eos_tokens(job).len() as i32,
            forced_count: forced.len() as i32,
            banned_count: banned.len() as i32,
            draws: job.sampling.draw.is_some().into(),
            top_k: top_k.map_or(0, |k| i32::try_from(k).unwrap_or(0)),
            penalty: job.sampling.repetition_penalty.unwrap_or(1.0) as f32,
            temperature: temperature.unwrap_or(1.0) as f32,
            top_p: top_p.unwrap_or(1.0) as f32,
            min_p: min_p.unwrap_or(0.0) as f32,
            typical_p: typical_p.unwrap_or(1.0) as f32,
            recurrent_state: Address::or_null(&row.recurrent_state),
            mrope_positions: Address::or_null(&state.mrope_positions),
            rope_position: job.positions_at(row.position)[0] as i32,
            uses_long_rope: job.uses_long_rope.into(),
        })
    }
}
