//! The process group: the collectives of one generation, as a model calls them.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use crynux_protocol::links::Transport;
use crynux_protocol::progress::CollectiveKind::{self, AllGather, AllReduce, Receive};
use crynux_protocol::progress::ProgressRecord;
use tch::Tensor;

use super::exchange::{Put, is_small};
use super::link::Link;
use super::{AbortHandle, Columns};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernels::Prefetch;
use crate::stopwatch::Stopwatch;
use crate::sys::host_memory::byte_size;
use crate::sys::torch::{Capture, Graph};

/// The kinds and sizes of the collectives in a graph.
#[derive(Default)]
pub struct CapturedCollectives(Vec<(CollectiveKind, u64)>);

pub struct Group {
    rank: usize,
    world_size: usize,
    is_on_a_card: bool,
    /// The links for small all-gathers, for other bytes, and for sums.
    small: Rc<dyn Link>,
    large: Rc<dyn Link>,
    summing: Rc<dyn Link>,
    /// Each transport that has passed its check.
    working: Vec<(Transport, Rc<dyn Link>)>,
    abort_handle: Arc<AbortHandle>,
    progress: Arc<ProgressRecord>,
    captured: RefCell<Option<CapturedCollectives>>,
    stopwatch: Option<Stopwatch>,
}

impl Group {
    /// A group in which one link carries everything.
    pub(super) fn new(
        device: &Device,
        [rank, world_size]: [usize; 2],
        link: Rc<dyn Link>,
        abort_handle: Arc<AbortHandle>,
        progress: Arc<ProgressRecord>,
    ) -> Self {
        Self {
            rank,
            world_size,
            is_on_a_card: device.stream().is_some(),
            small: link.clone(),
            large: link.clone(),
            summing: link,
            working: Vec::new(),
            abort_handle,
            progress,
            captured: RefCell::default(),
            stopwatch: None,
        }
    }

    pub(super) fn choosing_among(
        mut self,
        working: Vec<(Transport, Rc<dyn Link>)>,
        small: Transport,
        large: Transport,
    ) -> Result<Self> {
        self.working = working;
        (self.small, self.large) = (self.link(small)?, self.link(large)?);
        self.summing = self.link(Transport::Nccl).unwrap_or_else(|_| self.large.clone());
        Ok(self)
    }

    /// The same ranks over one transport.
    pub(super) fn over_only(&self, device: &Device, transport: Transport) -> Result<Self> {
        let (abort_handle, progress) = (self.abort_handle.clone(), self.progress.clone());
        let place = [self.rank, self.world_size];
        Ok(Self::new(device, place, self.link(transport)?, abort_handle, progress))
    }

    fn link(&self, transport: Transport) -> Result<Rc<dyn Link>> {
        let found = self.working.iter().find(|(working, _)| *working == transport);
        let missing = || Error::configuration(format!("the group has no {transport} transport"));
        found.map(|(_, link)| link.clone()).ok_or_else(missing)
    }

    pub(super) fn start_stopwatch(&mut self, device: &Device) -> Result<()> {
        self.stopwatch = Some(Stopwatch::new(device)?);
        Ok(())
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

    /// See [`Link::all_gather_columns`].
    pub fn all_gather_columns(
        &self,
        part: &Tensor,
        columns: &Columns,
        next: Prefetch,
    ) -> Result<Tensor> {
        self.exchange(AllGather, byte_size(part), |it| it.all_gather_columns(part, columns, next))
    }

    /// See [`Link::put`].
    pub fn put(&self, part: &Tensor, columns: usize) -> Option<Put> {
        self.link_for(AllGather, byte_size(part)).put(part, columns)
    }

    /// Whether [`Self::all_gather_slices`] is faster than one all-gather.
    pub fn overlaps(&self) -> bool {
        self.large.overlaps()
    }

    /// An all-gather of columns in which each slice of the rows travels while `compute` makes the
    /// part of the next. The slices are consecutive, from row 0.
    pub fn all_gather_slices(
        &self,
        slices: &[Range<usize>],
        columns: &Columns,
        compute: impl Fn(&Range<usize>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (Some(first), Some(last)) = (slices.first(), slices.last()) else {
            return Err(Error::fault("an all-gather has no rows"));
        };
        let mut parts = vec![compute(first)?];
        let whole = columns.new_whole(last.end as i64, &parts[0])?;
        let queued = slices.iter().enumerate().try_for_each(|(index, rows)| {
            let part = &parts[index];
            let mut target = whole.f_narrow(0, rows.start as i64, rows.len() as i64)?;
            self.record(AllGather, byte_size(part), || {
                self.large.start_all_gather(part, columns, &mut target)
            })?;
            parts.extend(slices.get(index + 1).map(&compute).transpose()?);
            Ok(())
        });
        // Even after an error, the tensors' memory must not be used again before the copies end.
        self.large.finish_all_gathers().and(queued).map(|()| whole)
    }

    pub fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        self.exchange(CollectiveKind::Send, byte_size(tensor), |link| link.send(tensor, peer))
    }

    pub fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()> {
        self.exchange(Receive, byte_size(tensor), |link| link.receive(tensor, peer))
    }

    /// Starts a graph, whose collectives are listed and not recorded as progress. See
    /// [`Capture::begin`].
    pub fn begin_capture(&self, sibling: Option<&Graph>) -> Result<Capture> {
        self.small.flush()?;
        self.captured.replace(Some(CapturedCollectives::default()));
        Capture::begin(sibling)
    }

    pub fn end_capture(&self, capture: Capture) -> Result<(Graph, CapturedCollectives)> {
        self.small.flush()?;
        Ok((capture.end()?, self.captured.take().unwrap_or_default()))
    }

    /// Records the collectives of a graph that is about to be replayed.
    pub fn before_replay(&self, collectives: &CapturedCollectives) -> Result<()> {
        self.small.flush()?;
        for &(kind, bytes) in &collectives.0 {
            self.progress.enter(kind, bytes);
        }
        self.tick()
    }

    fn link_for(&self, kind: CollectiveKind, bytes: usize) -> &dyn Link {
        match kind {
            AllGather if is_small(bytes) => &*self.small,
            AllGather | CollectiveKind::Send | Receive => &*self.large,
            _ => &*self.summing,
        }
    }

    /// Runs one collective on the link that suits it.
    pub(super) fn exchange<T>(
        &self,
        kind: CollectiveKind,
        bytes: usize,
        call: impl FnOnce(&dyn Link) -> Result<T>,
    ) -> Result<T> {
        self.record(kind, bytes, || call(self.link_for(kind, bytes)))
    }

    /// Records a collective for the watchdog and the stopwatch.
    fn record<T>(
        &self,
        kind: CollectiveKind,
        bytes: usize,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let bytes = bytes as u64;
        let call = || match &self.stopwatch {
            Some(stopwatch) => stopwatch.time(kind, bytes, call),
            None => call(),
        };
        if let Some(collectives) = self.captured.borrow_mut().as_mut() {
            collectives.0.push((kind, bytes));
            return call();
        }
        let number = self.progress.enter(kind, bytes);
        let result = call()?;
        // On a card the collective has only been queued, and the reporter sees it end.
        if !self.is_on_a_card {
            self.progress.finish(number);
        }
        Ok(result)
    }
}

#[cfg(test)]
impl Group {
    /// A group over a link of the test's own, with no link check.
    pub(super) fn over(device: &Device, link: Rc<dyn Link>, place: [usize; 2]) -> Self {
        let progress = Arc::new(ProgressRecord::map(&tempfile::tempfile().unwrap()).unwrap());
        Self::new(device, place, link, Arc::default(), progress)
    }
}
