//! The process group: the collectives of one generation, as a model calls them.

use std::cell::RefCell;
use std::fs::File;
use std::sync::Arc;

use crynux_protocol::message::{GroupId, JoinRequest};
use crynux_protocol::progress::CollectiveKind::{self, AllGather, AllReduce, Receive};
use crynux_protocol::progress::ProgressRecord;
use tch::Tensor;

use super::mailboxes::Mailboxes;
use super::nccl::Nccl;
use super::shared_memory::SharedMemory;
use super::transport::{SingleRank, Transport};
use super::{AbortHandle, link_check};
use crate::device::Device;
use crate::error::Result;
use crate::stopwatch::Stopwatch;
use crate::sys::host_memory::byte_size;

/// The id that rank 0 makes for a generation. It must be kept until every rank has joined.
pub struct Rendezvous {
    pub id: GroupId,
    _segment: Option<File>,
}

impl Rendezvous {
    pub fn new(device: &Device, world_size: usize) -> Result<Self> {
        let (id, _segment) = match device.stream() {
            _ if world_size == 1 => (Vec::new(), None),
            Some(_) => (crate::sys::nccl::unique_id()?, None),
            None => Mailboxes::create().map(|(id, file)| (id, Some(file)))?,
        };
        Ok(Self { id, _segment })
    }
}

/// The kinds and sizes of the collectives in a graph.
#[derive(Default)]
pub struct CapturedCollectives(Vec<(CollectiveKind, u64)>);

pub struct Group {
    rank: usize,
    world_size: usize,
    is_on_a_card: bool,
    transport: Box<dyn Transport>,
    abort_handle: Arc<AbortHandle>,
    progress: Arc<ProgressRecord>,
    captured: RefCell<Option<CapturedCollectives>>,
    stopwatch: Option<Stopwatch>,
}

impl Group {
    /// Connects to the other ranks, and checks every link that the mode uses.
    pub fn join(
        device: &Device,
        request: &JoinRequest,
        abort_handle: Arc<AbortHandle>,
        progress: Arc<ProgressRecord>,
    ) -> Result<Self> {
        let JoinRequest { rank, world_size, ref id, .. } = *request;
        progress.start_generation();
        let transport: Box<dyn Transport> = match device.stream() {
            _ if world_size == 1 => Box::new(SingleRank),
            Some(stream) => Box::new(Nccl::join(id, rank, world_size, stream, &abort_handle)?),
            None => {
                let may_spin = world_size * device.threads() <= Device::cores();
                let mail = Mailboxes::open(id, rank, world_size, may_spin, abort_handle.clone())?;
                Box::new(SharedMemory(mail))
            }
        };
        let (is_on_a_card, (captured, stopwatch)) = (device.stream().is_some(), Default::default());
        let mut group = Self {
            rank,
            world_size,
            is_on_a_card,
            transport,
            abort_handle,
            progress,
            captured,
            stopwatch,
        };
        link_check::run(&group, device, request.mode)?;
        group.progress.finish(group.progress.entered());
        group.stopwatch = request.is_timed.then(|| Stopwatch::new(device)).transpose()?;
        Ok(group)
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// Reports progress to the supervisor, and fails if the generation has ended.
    pub fn tick(&self) -> Result<()> {
        self.progress.tick();
        self.abort_handle.check()
    }

    /// The stopwatch, if the generation is timed.
    pub fn stopwatch(&self) -> Option<&Stopwatch> {
        self.stopwatch.as_ref()
    }

    /// Marks work that bypasses the reporter as finished. Call it once the device is done.
    pub fn finish_work(&self) -> Result<()> {
        self.progress.finish(self.progress.entered());
        self.abort_handle.check_results()
    }

    pub fn all_reduce(&self, tensor: &mut Tensor) -> Result<()> {
        self.exchange(AllReduce, byte_size(tensor), |link| link.all_reduce(tensor))
    }

    /// Every rank's `part`, stacked along a new first dimension.
    pub fn all_gather(&self, part: &Tensor) -> Result<Tensor> {
        let shape = [vec![self.world_size as i64], part.size()].concat();
        let mut whole = Tensor::f_empty(shape, (part.kind(), part.device()))?;
        self.all_gather_into(part, &mut whole)?;
        Ok(whole)
    }

    pub fn all_gather_into(&self, part: &Tensor, whole: &mut Tensor) -> Result<()> {
        self.exchange(AllGather, byte_size(part), |link| link.all_gather(part, whole))
    }

    pub fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        self.exchange(CollectiveKind::Send, byte_size(tensor), |link| link.send(tensor, peer))
    }

    pub fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()> {
        self.exchange(Receive, byte_size(tensor), |link| link.receive(tensor, peer))
    }

    /// Until [`Self::end_capture`], collectives are listed and not recorded as progress.
    pub fn begin_capture(&self) {
        self.captured.replace(Some(CapturedCollectives::default()));
    }

    pub fn end_capture(&self) -> CapturedCollectives {
        self.captured.take().unwrap_or_default()
    }

    /// Records the collectives of a graph that is about to be replayed.
    pub fn before_replay(&self, collectives: &CapturedCollectives) -> Result<()> {
        for &(kind, bytes) in &collectives.0 {
            self.progress.enter(kind, bytes);
        }
        self.tick()
    }

    /// Runs one collective, and records it for the watchdog and the stopwatch.
    pub(super) fn exchange(
        &self,
        kind: CollectiveKind,
        bytes: usize,
        call: impl FnOnce(&dyn Transport) -> Result<()>,
    ) -> Result<()> {
        let bytes = bytes as u64;
        let call = || match &self.stopwatch {
            Some(stopwatch) => stopwatch.time(kind, bytes, || call(&*self.transport)),
            None => call(&*self.transport),
        };
        if let Some(collectives) = self.captured.borrow_mut().as_mut() {
            collectives.0.push((kind, bytes));
            return call();
        }
        let number = self.progress.enter(kind, bytes);
        call()?;
        // On a card the collective has only been queued, and the reporter sees it end.
        if !self.is_on_a_card {
            self.progress.finish(number);
        }
        Ok(())
    }
}

#[cfg(test)]
impl Group {
    /// A group over a transport of the test's own, with no link check.
    pub(super) fn over(transport: Box<dyn Transport>, rank: usize, world_size: usize) -> Self {
        let progress = Arc::new(ProgressRecord::map(&tempfile::tempfile().unwrap()).unwrap());
        let (is_on_a_card, abort_handle, captured, stopwatch) = Default::default();
        Self {
            rank,
            world_size,
            is_on_a_card,
            transport,
            abort_handle,
            progress,
            captured,
            stopwatch,
        }
    }
}
