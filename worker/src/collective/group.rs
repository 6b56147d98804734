//! One generation of a group, as the model sees it.

use std::cell::RefCell;
use std::fs::File;
use std::sync::Arc;

use crynux_protocol::message::{GroupId, Membership};
use crynux_protocol::progress::{CollectiveKind, Record};
use tch::Tensor;

use super::nccl::Nccl;
use super::shared_memory::SharedMemory;
use super::{Lifeline, link_check};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::sys::host_memory::byte_size;

/// A way to move contiguous tensors between ranks. On a card each call only queues its work.
pub(super) trait Transport {
    /// Replaces `tensor` by the sum over all ranks, with the same bits on each.
    fn all_reduce(&self, tensor: &mut Tensor) -> Result<()>;
    /// Fills `whole`, whose first dimension is the rank, with every rank's `part`.
    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()>;
    fn send(&self, tensor: &Tensor, peer: usize) -> Result<()>;
    fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()>;
}

/// The id that rank 0 makes for a generation. It must be kept until every rank has joined.
pub struct Invitation {
    pub id: GroupId,
    _segment: Option<File>,
}

impl Invitation {
    pub fn new(device: &Device, world_size: usize) -> Result<Self> {
        let (id, _segment) = match device.stream() {
            _ if world_size == 1 => (Vec::new(), None),
            Some(_) => (crate::sys::nccl::unique_id()?, None),
            None => SharedMemory::create().map(|(id, file)| (id, Some(file)))?,
        };
        Ok(Self { id, _segment })
    }
}

/// The kinds and sizes of the collectives in a graph.
#[derive(Default)]
pub struct Traffic(Vec<(CollectiveKind, u64)>);

pub struct Group {
    rank: usize,
    world_size: usize,
    /// `None` in a group of one.
    transport: Option<Box<dyn Transport>>,
    lifeline: Arc<Lifeline>,
    progress: Arc<Record>,
    captured: RefCell<Option<Traffic>>,
}

impl Group {
    /// Meets the other ranks, and checks every link that the mode uses.
    pub fn join(
        device: &Device,
        membership: &Membership,
        lifeline: Arc<Lifeline>,
        progress: Arc<Record>,
    ) -> Result<Self> {
        let Membership { rank, world_size, ref id, .. } = *membership;
        progress.start_generation();
        let transport: Option<Box<dyn Transport>> = match device.stream() {
            _ if world_size == 1 => None,
            Some(stream) => Some(Box::new(Nccl::join(id, rank, world_size, stream, &lifeline)?)),
            None => {
                let may_spin = world_size * device.threads() <= Device::cores();
                Some(Box::new(SharedMemory::join(
                    id,
                    rank,
                    world_size,
                    may_spin,
                    lifeline.clone(),
                )?))
            }
        };
        let captured = RefCell::default();
        let group = Self { rank, world_size, transport, lifeline, progress, captured };
        link_check::run(&group, device, membership.mode)?;
        group.progress.finish(group.progress.entered());
        Ok(group)
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// Shows the supervisor that work goes on, and fails if the generation has ended.
    pub fn tick(&self) -> Result<()> {
        self.progress.tick();
        self.lifeline.check()
    }

    pub fn all_reduce(&self, tensor: &mut Tensor) -> Result<()> {
        self.exchange(CollectiveKind::AllReduce, byte_size(tensor), tensor.device(), |transport| {
            transport.all_reduce(tensor)
        })
    }

    /// Every rank's `part`, stacked along a new first dimension.
    pub fn all_gather(&self, part: &Tensor) -> Result<Tensor> {
        let shape = [vec![self.world_size as i64], part.size()].concat();
        let mut whole = Tensor::f_empty(shape, (part.kind(), part.device()))?;
        self.exchange(CollectiveKind::AllGather, byte_size(part), part.device(), |transport| {
            transport.all_gather(part, &mut whole)
        })?;
        Ok(whole)
    }

    pub fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        self.exchange(CollectiveKind::Send, byte_size(tensor), tensor.device(), |transport| {
            transport.send(tensor, peer)
        })
    }

    pub fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()> {
        self.exchange(CollectiveKind::Receive, byte_size(tensor), tensor.device(), |transport| {
            transport.receive(tensor, peer)
        })
    }

    /// Until [`Self::end_capture`], collectives are listed and not recorded as progress.
    pub fn begin_capture(&self) {
        self.captured.replace(Some(Traffic::default()));
    }

    pub fn end_capture(&self) -> Traffic {
        self.captured.take().unwrap_or_default()
    }

    /// Records the collectives of a graph that is about to be replayed.
    pub fn before_replay(&self, traffic: &Traffic) -> Result<()> {
        for &(kind, bytes) in &traffic.0 {
            self.progress.enter(kind, bytes);
        }
        self.tick()
    }

    fn exchange(
        &self,
        kind: CollectiveKind,
        bytes: usize,
        device: tch::Device,
        call: impl FnOnce(&dyn Transport) -> Result<()>,
    ) -> Result<()> {
        let transport = self.transport.as_deref();
        let transport = transport.ok_or_else(|| Error::fault("a collective in a group of one"))?;
        if let Some(traffic) = self.captured.borrow_mut().as_mut() {
            traffic.0.push((kind, bytes as u64));
            return call(transport);
        }
        let number = self.progress.enter(kind, bytes as u64);
        call(transport)?;
        // On a card it has only been queued, and the reporter sees it end.
        if !device.is_cuda() {
            self.progress.finish(number);
        }
        Ok(())
    }
}

#[cfg(test)]
impl Group {
    /// A group over a transport of the test's own, with no link check.
    pub(super) fn over(transport: Box<dyn Transport>, rank: usize, world_size: usize) -> Self {
        let progress = Arc::new(Record::map(&tempfile::tempfile().unwrap()).unwrap());
        let (lifeline, captured) = Default::default();
        Self { rank, world_size, transport: Some(transport), lifeline, progress, captured }
    }
}
