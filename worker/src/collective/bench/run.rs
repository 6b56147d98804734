//! Runs one collective on known values, counts the wrong elements, and times it.

use crynux_protocol::measure::{CollectiveOp, CollectiveResult, CollectiveTest};
use crynux_protocol::progress::CollectiveKind::{
    self, AllToAll, Broadcast, Reduce, ReduceScatter, SendReceive,
};
use tch::{Kind, Tensor};

use super::BenchCollectives;
use crate::collective::{Group, timing};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::sys::host_memory::byte_size;

/// The period of the test values. It is a prime, so that a misplaced piece of any round size shows.
const PERIOD: i64 = 1021;
/// How many elements are queued between two waits. A card only queues its runs, and one wait for
/// all of them could look like a hang. With this many, the cost of a wait does not show.
const QUEUED_ELEMENTS: u64 = 64 << 20;

pub fn run(group: &Group, device: &Device, test: CollectiveTest) -> Result<CollectiveResult> {
    let only = test.transport.map(|transport| group.over_only(device, transport)).transpose()?;
    let group = only.as_ref().unwrap_or(group);
    let case = Case::new(group, device, test);
    // The first run also makes NCCL connect the peers.
    let mut wrong_elements = case.check()?;
    let (input, mut scratch, mut output) = case.buffers()?;
    case.run_once(&input, &mut scratch, &mut output)?;
    let repeats = u64::from(test.repeats.max(1));
    let batches = repeats.div_ceil((QUEUED_ELEMENTS / test.elements.max(1)).max(1));
    let seconds =
        timing::seconds_per_run(group, device, [batches, repeats.div_ceil(batches)], || {
            case.run_once(&input, &mut scratch, &mut output)
        })?;
    drop((input, scratch, output));
    wrong_elements += case.check()?;
    group.finish_work()?;
    Ok(CollectiveResult { seconds, wrong_elements })
}

struct Case<'a> {
    group: &'a Group,
    device: tch::Device,
    operation: CollectiveOp,
    elements: i64,
    piece: i64,
    /// The root changes with the size, so that a sweep tries several.
    root: usize,
}

impl<'a> Case<'a> {
    fn new(
        group: &'a Group,
        device: &Device,
        CollectiveTest { operation, elements, .. }: CollectiveTest,
    ) -> Self {
        let (elements, ranks) = (elements as i64, group.world_size());
        let (piece, root) = (elements / ranks as i64, elements.max(1).ilog2() as usize % ranks);
        Self { group, device: device.torch(), operation, elements, piece, root }
    }

    /// Small integers, whose sums are exact in any order.
    fn values(&self, rank: usize, first: i64, count: i64) -> Result<Tensor> {
        let start = first + 17 * rank as i64;
        let indices = Tensor::f_arange_start(start, start + count, (Kind::Int, self.device))?;
        Ok(indices.f_remainder(PERIOD)?.f_add_scalar(rank as i64 + 1)?.f_to_kind(Kind::Float)?)
    }

    /// The input, a scratch piece and the output. For an in-place collective the output starts as
    /// the input.
    fn buffers(&self) -> Result<(Tensor, Tensor, Tensor)> {
        let own = |count| self.values(self.group.rank(), 0, count);
        let zeros = |count| Tensor::f_zeros([count], (Kind::Float, self.device));
        let (input, output) = match self.operation {
            CollectiveOp::AllReduce | CollectiveOp::Reduce | CollectiveOp::Broadcast => {
                (zeros(0)?, own(self.elements)?)
            }
            CollectiveOp::AllGather => (own(self.piece)?, zeros(self.elements)?),
            CollectiveOp::ReduceScatter => (own(self.elements)?, zeros(self.piece)?),
            _ => (own(self.elements)?, zeros(self.elements)?),
        };
        Ok((input, zeros(self.piece)?, output))
    }

    fn run_once(&self, input: &Tensor, piece: &mut Tensor, output: &mut Tensor) -> Result<()> {
        let group = self.group;
        match self.operation {
            CollectiveOp::AllReduce => group.all_reduce(output),
            CollectiveOp::Reduce => {
                self.exchange(Reduce, byte_size(output), |link| link.reduce(output, self.root))
            }
            CollectiveOp::Broadcast => self
                .exchange(Broadcast, byte_size(output), |link| link.broadcast(output, self.root)),
            CollectiveOp::AllGather => group.all_gather_into(input, output),
            CollectiveOp::ReduceScatter => self.reduce_scatter(input, output),
            CollectiveOp::AllToAll => {
                self.exchange(AllToAll, byte_size(input), |link| link.all_to_all(input, output))
            }
            CollectiveOp::SendReceive => {
                let next = (group.rank() + 1) % group.world_size();
                self.exchange(SendReceive, byte_size(input), |link| {
                    link.send_receive((input, next), (output, self.previous()))
                })
            }
            CollectiveOp::ReduceScatterAllGather => {
                self.reduce_scatter(input, piece)?;
                group.all_gather_into(piece, output)
            }
        }
    }

    fn reduce_scatter(&self, whole: &Tensor, part: &mut Tensor) -> Result<()> {
        self.exchange(ReduceScatter, byte_size(whole), |link| link.reduce_scatter(whole, part))
    }

    fn exchange(
        &self,
        kind: CollectiveKind,
        bytes: usize,
        call: impl FnOnce(&dyn BenchCollectives) -> Result<()>,
    ) -> Result<()> {
        self.group.exchange(kind, bytes, |link| match link.bench_collectives() {
            Some(collectives) => call(collectives),
            None => Err(Error::configuration(format!("this transport has no {}", self.operation))),
        })
    }

    fn previous(&self) -> usize {
        (self.group.rank() + self.group.world_size() - 1) % self.group.world_size()
    }

    fn expected(&self) -> Result<Tensor> {
        let (rank, ranks) = (self.group.rank(), 0..self.group.world_size());
        let sum = |first, count| {
            let add = |sum: Tensor, peer| Ok(sum.f_add(&self.values(peer, first, count)?)?);
            ranks.clone().skip(1).try_fold(self.values(0, first, count)?, add)
        };
        let pieces = |first| {
            let pieces = ranks.clone().map(|peer| self.values(peer, first, self.piece));
            Ok(Tensor::f_cat(&pieces.collect::<Result<Vec<_>>>()?, 0)?)
        };
        match self.operation {
            CollectiveOp::Reduce if rank != self.root => self.values(rank, 0, self.elements),
            CollectiveOp::AllReduce
            | CollectiveOp::Reduce
            | CollectiveOp::ReduceScatterAllGather => sum(0, self.elements),
            CollectiveOp::Broadcast => self.values(self.root, 0, self.elements),
            CollectiveOp::AllGather => pieces(0),
            CollectiveOp::ReduceScatter => sum(rank as i64 * self.piece, self.piece),
            CollectiveOp::AllToAll => pieces(rank as i64 * self.piece),
            CollectiveOp::SendReceive => self.values(self.previous(), 0, self.elements),
        }
    }

    fn check(&self) -> Result<u64> {
        let (input, mut piece, mut output) = self.buffers()?;
        self.run_once(&input, &mut piece, &mut output)?;
        Ok(output.f_ne_tensor(&self.expected()?)?.f_sum(Kind::Int64)?.f_int64_value(&[])? as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collective::faulty::Faulty;
    use crate::collective::shared_memory::tests::on_ranks;

    #[test]
    fn a_corrupted_element_is_counted_in_every_operation() {
        for operation in CollectiveOp::ALL {
            let wrong = |corrupted_byte| {
                on_ranks(3, |link| {
                    let rank = link.rank();
                    let (device, link) = (Device::Cpu { threads: 1 }, Faulty(link, corrupted_byte));
                    let group = Group::over(&device, std::rc::Rc::new(link), [rank, 3]);
                    let test =
                        CollectiveTest { operation, elements: 3 * 37, repeats: 1, transport: None };
                    run(&group, &device, test).unwrap().wrong_elements
                })
            };
            assert_eq!(wrong(usize::MAX), [0; 3], "{operation}");
            assert!(wrong(42).iter().all(|&count| count > 0), "{operation}");
        }
    }
}
