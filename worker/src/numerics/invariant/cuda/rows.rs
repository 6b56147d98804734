//! Rows as the kernels see them. A graph reads them from one fixed table, so it holds no task's
//! address.

use crynux_protocol::job::Job;
use crynux_protocol::step::{BATCH_ROWS, PAGE_TOKENS};
use tch::{Kind, Tensor};

use super::abi::Sequence;
use crate::decoder::Restriction;
use crate::device::Device;
use crate::error::Result;
use crate::numerics::invariant::backend::Row;
use crate::sys::cuda::Stream;
use crate::sys::kernel::Address;

pub struct State {
    words: Tensor,
    seen: Option<Tensor>,
    page_table: Tensor,
    listed_pages: usize,
    restricted: Option<Tensor>,
    placement: Option<Tensor>,
}

impl State {
    pub fn new(device: Device, job: &Job, vocab: usize) -> Result<Self> {
        let seen = job
            .sampling
            .repetition_penalty
            .map(|_| crate::decoder::seen_in(&job.prompt, vocab, device));
        let pages = job.cached_positions().div_ceil(PAGE_TOKENS) as i64;
        let placement = job.images.as_ref().and_then(|images| images.positions.as_ref());
        let placement =
            placement.map(|all| device.upload(all.prompt.as_flattened().iter().copied()));
        Ok(Self {
            words: device.upload([0, 0].iter().chain(eos_tokens(job)).copied())?,
            seen: seen.transpose()?,
            page_table: Tensor::f_empty([pages], (Kind::Int64, device.torch()))?,
            listed_pages: 0,
            restricted: None,
            placement: placement.transpose()?,
        })
    }
}

/// A single row's end is its task's, so it is never padded.
fn eos_tokens(job: &Job) -> &[u32] {
    if job.rows > 1 { &job.eos_tokens } else { &[] }
}

pub struct Table {
    device: Device,
    stream: Stream,
    sequences: Tensor,
}

impl Table {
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
    pub fn write(&self, rows: &mut [&mut Row<State>]) -> Result<()> {
        let sequences =
            rows.iter_mut().map(|row| self.describe(row)).collect::<Result<Vec<_>>>()?;
        self.stream.write(&self.sequences, 0, &sequences)
    }

    fn describe(&self, row: &mut Row<State>) -> Result<Sequence> {
        let Row { job, state, restriction: Restriction { forced, banned }, .. } = row;
        let new_pages: Vec<_> =
            row.pages[state.listed_pages..].iter().map(|page| Address::of(&page.tensor)).collect();
        self.stream.write(&state.page_table, state.listed_pages, &new_pages)?;
        state.listed_pages = row.pages.len();
        let is_restricted = !forced.is_empty() || !banned.is_empty();
        state.restricted = is_restricted
            .then(|| self.device.upload(forced.iter().chain(&*banned).copied()))
            .transpose()?;

        let draw = job.sampling.draw.unwrap_or_default();
        Ok(Sequence {
            pages: Address::of(&state.page_table),
            state: Address::of(&state.words),
            seen: Address::or_null(&state.seen),
            restricted: Address::or_null(&state.restricted),
            seed: job.seed,
            position: row.position as i32,
            index: row.index as i32,
            fed: row.fed.map_or(-1, |token| token as i32),
            pad_token: job.pad_token as i32,
            end_count: eos_tokens(job).len() as i32,
            forced_count: forced.len() as i32,
            banned_count: banned.len() as i32,
            draws: job.sampling.draw.is_some().into(),
            top_k: draw.top_k.map_or(0, |k| i32::try_from(k).unwrap_or(0)),
            penalty: job.sampling.repetition_penalty.unwrap_or(1.0) as f32,
            temperature: draw.temperature.unwrap_or(1.0) as f32,
            top_p: draw.top_p.unwrap_or(1.0) as f32,
            min_p: draw.min_p.unwrap_or(0.0) as f32,
            typical_p: draw.typical_p.unwrap_or(1.0) as f32,
            memory: Address::or_null(&row.memory),
            placement: Address::or_null(&state.placement),
            step_place: job.positions_at(row.position)[0] as i32,
            uses_long_rope: job.uses_long_rope.into(),
        })
    }
}
