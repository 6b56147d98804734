//! Brings experts from host memory to the card before their matmuls.
//!
//! Kernels fetch those that a decode pass or a short chunk has chosen, and keep the most used on the
//! card. A long chunk needs nearly all, so a second stream stages them a layer ahead. A table changes
//! only together with the weights, by kernels that wait for no peer, so it stays true through an abort.

use std::cell::Cell;

use crynux_protocol::measure::HostReads;
use tch::{Kind, Tensor};

use super::abi::ExpertPlaces;
use crate::error::Result;
use crate::kernels::{AMPERE, Build, Source, kernel_struct, source};
use crate::numerics::invariant::host_experts::HostSegment;
use crate::numerics::invariant::stage::Stage;
use crate::sys::cuda::{Card, Event, Stream};
use crate::sys::kernel::{Address, Argument, Kernel};

pub const SOURCE: Source =
    source!("../kernels/", "host_experts.cu", ExpertTable, ExpertSegment, ReadCounts);

/// A chunk with this many picks for each expert has all of them staged.
const BULK_PICKS: usize = 8;
/// These fill a PCIe 5 x16 link, and leave most of the card to a chunk's matmuls.
const MOVE_GRID: [usize; 3] = [32, 1, 1];
const MOVE_THREADS: usize = 256;
const STAGING_ALIGNMENT: usize = 256;

kernel_struct! {
    struct ExpertTable {
        places: Address,
        uses: Address,
        experts: i32,
        residents: i32,
        expert_bytes: u64,
    }
}

kernel_struct! {
    struct ExpertSegment {
        residents: Address,
        host: Address,
        staging: Address,
        bytes: u64,
    }
}

kernel_struct! {
    struct ReadCounts {
        layers: u64,
        needed: u64,
        missed: u64,
        swapped: u64,
        bytes: u64,
        nanoseconds: u64,
        started: u64,
        ended: u64,
    }
}

pub struct HostExperts {
    /// They come first, since unloading them waits for the card.
    place_experts: Kernel,
    move_experts: Kernel,
    stage_experts: Kernel,
    /// The layers that have experts in host memory.
    layers: Vec<HostLayer>,
    /// Those layers take turns at them.
    _staging: Vec<Tensor>,
    moves: Tensor,
    /// The [`ReadCounts`] of decode passes, and of chunks.
    counts: [Tensor; 2],
    stream: Stream,
    copy_stream: Stream,
    /// The layer that is being staged in bulk, and the end of that.
    ahead: Cell<Option<(usize, Event)>>,
}

struct HostLayer {
    table: ExpertTable,
    segments: Vec<ExpertSegment>,
    /// The same on the card.
    segment_list: Tensor,
    /// What `table` points to.
    _columns: [Tensor; 2],
}

pub fn build(max_experts: usize) -> Build {
    Build::new(Kind::Float, &[]).needing(AMPERE).define("MAX_EXPERTS", max_experts)
}

impl HostExperts {
    /// `None` if the stage has all its experts on the card.
    pub fn new(card: Card, stream: Stream, stage: &Stage) -> Result<Option<Self>> {
        let layers = stage.shard.layers.clone().zip(&stage.layers).filter_map(|(index, layer)| {
            let count = stage.model.layers[index].experts()?.count;
            let in_host = stage.shard.layer_shards[index].host_experts;
            (in_host > 0).then_some((&layer.experts.as_ref()?.host[..], [count, in_host]))
        });
        let layers = Vec::from_iter(layers);
        let Some(max_experts) = layers.iter().map(|(_, [count, _])| *count).max() else {
            return Ok(None);
        };
        let sizes = layers.iter().map(|(segments, [_, in_host])| {
            segments.iter().map(|segment| staged_bytes(segment, *in_host)).sum()
        });
        let (bytes, device) = (sizes.fold(0, usize::max), stage.device.torch());
        let staging = |_| Tensor::f_empty([bytes as i64], (Kind::Uint8, device));
        let staging = (0..layers.len().min(2)).map(staging).collect::<Result<Vec<_>, _>>()?;
        let layers = layers.into_iter().zip(staging.iter().cycle());
        let layers =
            layers.map(|((own, counts), staging)| HostLayer::new(own, counts, staging, stream));
        let counts =
            || Tensor::f_zeros([size_of::<ReadCounts>() as i64 / 8], (Kind::Int64, device));
        let [module] = build(max_experts).load(card, [SOURCE])?;
        Ok(Some(Self {
            place_experts: module.kernel("place_experts")?,
            move_experts: module.kernel("move_experts")?,
            stage_experts: module.kernel("stage_experts")?,
            layers: layers.collect::<Result<_>>()?,
            _staging: staging,
            moves: Tensor::f_empty([1 + 2 * max_experts as i64], (Kind::Int, device))?,
            counts: [counts()?, counts()?],
            stream,
            copy_stream: copy_stream()?,
            ahead: Cell::new(None),
        }))
    }

    /// The index in `layers` and the segment whose residents are `weights`.
    fn find(&self, weights: &Tensor) -> Option<(usize, &ExpertSegment)> {
        let residents = Address::of(weights);
        self.layers.iter().enumerate().find_map(|(index, layer)| {
            Some((index, layer.segments.iter().find(|segment| segment.residents == residents)?))
        })
    }

    /// `None` if the segment with these `weights` has all its experts on the card.
    pub fn places(&self, weights: &Tensor) -> Option<ExpertPlaces> {
        let (index, segment) = self.find(weights)?;
        let ExpertTable { places, residents, .. } = self.layers[index].table;
        Some(ExpertPlaces { places, staging: segment.staging, residents })
    }

    /// Queues what brings the experts of `picks` to their places, for the whole layer that has
    /// `weights`. `chunk_picks` counts a chunk's without its padding, and is `None` in a decode pass.
    pub fn fetch(
        &self,
        weights: &Tensor,
        picks: &Tensor,
        chunk_picks: Option<usize>,
    ) -> Result<()> {
        let Some((index, _)) = self.find(weights) else { return Ok(()) };
        let HostLayer { table, segments, segment_list, .. } = &self.layers[index];
        // All layers decide alike, so that no copy ahead meets a swap.
        let bulk_picks = BULK_PICKS * self.layers[0].table.experts as usize;
        if chunk_picks.is_some_and(|picks| picks >= bulk_picks) {
            return self.fetch_all(index);
        }
        let counts = Address::of(&self.counts[usize::from(chunk_picks.is_some())]);
        let (moves, count) = (Address::of(&self.moves), picks.numel() as i32);
        let arguments: &[&dyn Argument] = &[table, &Address::of(picks), &count, &moves, &counts];
        self.place_experts.launch(self.stream, [1, 1, 1], 32, arguments)?;
        let arguments: &[&dyn Argument] =
            &[&Address::of(segment_list), &(segments.len() as i32), &moves, &counts];
        self.move_experts.launch(self.stream, MOVE_GRID, MOVE_THREADS, arguments)
    }

    fn fetch_all(&self, index: usize) -> Result<()> {
        // The layer before this one has then finished with the buffer that the next takes.
        self.copy_stream.wait_for(self.stream)?;
        let staged = match self.ahead.take() {
            Some((layer, staged)) if layer == index => staged,
            _ => self.stage_all(index)?,
        };
        if index + 1 < self.layers.len() {
            self.ahead.set(Some((index + 1, self.stage_all(index + 1)?)));
        }
        self.stream.wait_until(&staged)
    }

    /// A kernel is nearly as fast as a copy engine, where the exchange's copies would queue behind it.
    fn stage_all(&self, index: usize) -> Result<Event> {
        let HostLayer { table, segments, segment_list, .. } = &self.layers[index];
        let (list, count) = (Address::of(segment_list), table.experts - table.residents);
        let arguments: &[&dyn Argument] = &[&list, &(segments.len() as i32), &count];
        self.stage_experts.launch(self.copy_stream, MOVE_GRID, MOVE_THREADS, arguments)?;
        self.copy_stream.event()
    }

    /// A chunk that was cut short may have left a copy under way.
    pub fn end_generation(&self) {
        self.ahead.take();
        // A card that has failed fails the next step too.
        let _ = self.copy_stream.synchronize();
    }

    pub fn take_reads(&self) -> Result<HostReads> {
        let mut counts = self.counts[0].shallow_clone();
        let words = Vec::<i64>::try_from(&counts)?;
        let _ = counts.f_zero_()?;
        let [layers, needed, missed, swapped, bytes, nanoseconds, started, ended] =
            std::array::from_fn(|index| words[index] as u64);
        let (passes, nanoseconds) =
            (layers / self.layers.len() as u64, nanoseconds + ended - started);
        let seconds = nanoseconds as f64 / 1e9;
        Ok(HostReads { passes, needed, missed, swapped, bytes, seconds, link_bytes_per_s: 0.0 })
    }
}

impl HostLayer {
    fn new(
        host: &[HostSegment],
        [experts, in_host]: [usize; 2],
        staging: &Tensor,
        stream: Stream,
    ) -> Result<Self> {
        let (device, mut offset) = (staging.device(), 0);
        let segments = Vec::from_iter(host.iter().map(|segment| {
            let staging = Address::of(staging).plus(offset);
            offset += staged_bytes(segment, in_host);
            let (host, bytes) = (segment.memory.address(), segment.expert_bytes as u64);
            ExpertSegment { residents: segment.residents, host, staging, bytes }
        }));
        let list_bytes = size_of_val(&segments[..]) as i64;
        let segment_list = Tensor::f_empty([list_bytes], (Kind::Uint8, device))?;
        stream.write(&segment_list, 0, &segments)?;
        let places = Tensor::f_arange(experts as i64, (Kind::Int, device))?;
        let uses = Tensor::f_zeros([experts as i64], (Kind::Float, device))?;
        let table = ExpertTable {
            places: Address::of(&places),
            uses: Address::of(&uses),
            experts: experts as i32,
            residents: (experts - in_host) as i32,
            expert_bytes: segments.iter().map(|segment| segment.bytes).sum(),
        };
        Ok(Self { table, segments, segment_list, _columns: [places, uses] })
    }
}

fn staged_bytes(segment: &HostSegment, in_host: usize) -> usize {
    (in_host * segment.expert_bytes).next_multiple_of(STAGING_ALIGNMENT)
}

/// A stream is never destroyed, so every model takes the same one.
fn copy_stream() -> Result<Stream> {
    thread_local!(static STREAM: Result<Stream> = Stream::urgent());
    STREAM.with(Clone::clone)
}
