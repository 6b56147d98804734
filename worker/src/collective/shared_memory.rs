//! Collectives between CPU ranks.
//!
//! There is a mailbox for each ordered pair of ranks, and a rank's mailbox to itself is read by
//! all. The segment has no name in `/dev/shm`, so nothing remains of it however the ranks end.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crynux_protocol::message::GroupId;
use crynux_protocol::progress::CollectiveKind;
use tch::Tensor;

use super::Lifeline;
use super::group::Transport;
use crate::error::{Error, Result};
use crate::sys::host_memory::{bytes, bytes_mut};
use crate::sys::os;
use crate::sys::segment::{Counter, LETTER_BYTES, Segment};

/// How long a rank with a core of its own polls before it sleeps.
const SPIN: Duration = Duration::from_micros(200);
/// How often a sleeping rank looks whether the generation has ended.
const NAP: Duration = Duration::from_millis(20);

pub struct SharedMemory {
    segment: Segment,
    rank: usize,
    world_size: usize,
    /// With more ranks than cores, polling would only keep the awaited rank from running.
    may_spin: bool,
    lifeline: Arc<Lifeline>,
}

impl SharedMemory {
    /// A new segment, which others can open while the file is held.
    pub fn create() -> Result<(GroupId, File)> {
        let create = || {
            let file = os::anonymous_file(c"crynux-collectives")?;
            // This is the process's number in the `/proc` that is mounted, unlike `getpid`.
            let process = std::fs::read_link("/proc/self")?;
            let (inode, descriptor) = (file.metadata()?.ino(), file.as_raw_fd());
            Ok((format!("{inode} /proc/{}/fd/{descriptor}", process.display()).into_bytes(), file))
        };
        create().map_err(|error: std::io::Error| {
            Error::configuration(format!("cannot make shared memory: {error}"))
        })
    }

    pub fn join(
        id: &[u8],
        rank: usize,
        world_size: usize,
        may_spin: bool,
        lifeline: Arc<Lifeline>,
    ) -> Result<Self> {
        let id = String::from_utf8_lossy(id);
        let (inode, path) = id.split_once(' ').unwrap_or_default();
        let open = || {
            let file = File::options().read(true).write(true).open(path)?;
            // Rank 0 may have moved on, and used the descriptor for something else.
            if file.metadata()?.ino().to_string() != inode {
                return Err(std::io::ErrorKind::NotFound.into());
            }
            Segment::map(&file, world_size * world_size)
        };
        let segment = open().map_err(|error| {
            Error::collective(format!("cannot open rank 0's shared memory at {path}: {error}"))
        })?;
        Ok(Self { segment, rank, world_size, may_spin, lifeline })
    }

    fn mailbox(&self, from: usize, to: usize) -> usize {
        from * self.world_size + to
    }

    fn gather(&self, kind: CollectiveKind, part: &[u8], whole: &mut [u8]) -> Result<()> {
        let label = label(kind, part.len());
        for (index, letter) in part.chunks(LETTER_BYTES).enumerate() {
            // Every peer has posted the last letter, and so has read the one that this replaces.
            let number = self.post(self.mailbox(self.rank, self.rank), label, letter);
            for (peer, theirs) in whole.chunks_mut(part.len()).enumerate() {
                let target = &mut theirs[index * LETTER_BYTES..][..letter.len()];
                self.collect(peer, peer, number, label, target)?;
            }
        }
        Ok(())
    }

    fn post(&self, mailbox: usize, label: u64, letter: &[u8]) -> u32 {
        let header = self.segment.header(mailbox);
        let number = header.posted.value.load(SeqCst).wrapping_add(1);
        self.segment.write(mailbox, number, letter);
        header.labels[number as usize % 2].store(label, SeqCst);
        publish(&header.posted, number);
        number
    }

    fn collect(
        &self,
        from: usize,
        to: usize,
        number: u32,
        label: u64,
        into: &mut [u8],
    ) -> Result<()> {
        let mailbox = self.mailbox(from, to);
        let header = self.segment.header(mailbox);
        self.wait(&header.posted, number)?;
        if header.labels[number as usize % 2].load(SeqCst) != label {
            return Err(Error::collective(format!("rank {from} is in another collective")));
        }
        self.segment.read(mailbox, number, into);
        Ok(())
    }

    /// Waits until `counter`, which may wrap, has reached `target`.
    fn wait(&self, counter: &Counter, target: u32) -> Result<()> {
        let mut spin_until = None;
        loop {
            let value = counter.value.load(SeqCst);
            if value.wrapping_sub(target) as i32 >= 0 {
                return Ok(());
            }
            self.lifeline.check()?;
            let now = Instant::now();
            if self.may_spin && now < *spin_until.get_or_insert(now + SPIN) {
                std::hint::spin_loop();
            } else {
                counter.sleepers.fetch_add(1, SeqCst);
                os::futex_wait(&counter.value, value, NAP);
                counter.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }
}

fn label(kind: CollectiveKind, size: usize) -> u64 {
    (size as u64) << 8 | kind as u64
}

fn publish(counter: &Counter, value: u32) {
    counter.value.store(value, SeqCst);
    if counter.sleepers.load(SeqCst) > 0 {
        os::futex_wake_all(&counter.value);
    }
}

impl Transport for SharedMemory {
    fn all_reduce(&self, tensor: &mut Tensor) -> Result<()> {
        let flat = tensor.f_view([-1])?;
        let letter_elements = LETTER_BYTES / tensor.kind().elt_size_in_bytes();
        for mut piece in flat.f_split(letter_elements as i64, 0)? {
            let shape = [self.world_size as i64, piece.numel() as i64];
            let mut parts = Tensor::f_empty(shape, (piece.kind(), piece.device()))?;
            self.gather(CollectiveKind::AllReduce, bytes(&piece), bytes_mut(&mut parts))?;
            // In rank order, so that every rank rounds alike.
            piece.f_copy_(&parts.f_get(0)?)?;
            for peer in 1..self.world_size as i64 {
                let _ = piece.f_add_(&parts.f_get(peer)?)?;
            }
        }
        Ok(())
    }

    fn all_gather(&self, part: &Tensor, whole: &mut Tensor) -> Result<()> {
        self.gather(CollectiveKind::AllGather, bytes(part), bytes_mut(whole))
    }

    fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        let (mailbox, data) = (self.mailbox(self.rank, peer), bytes(tensor));
        let header = self.segment.header(mailbox);
        for letter in data.chunks(LETTER_BYTES) {
            self.wait(&header.taken, header.posted.value.load(SeqCst).wrapping_sub(1))?;
            self.post(mailbox, label(CollectiveKind::Send, data.len()), letter);
        }
        Ok(())
    }

    fn receive(&self, tensor: &mut Tensor, peer: usize) -> Result<()> {
        let (header, data) =
            (self.segment.header(self.mailbox(peer, self.rank)), bytes_mut(tensor));
        let label = label(CollectiveKind::Send, data.len());
        for letter in data.chunks_mut(LETTER_BYTES) {
            let number = header.taken.value.load(SeqCst).wrapping_add(1);
            self.collect(peer, self.rank, number, label, letter)?;
            publish(&header.taken, number);
        }
        Ok(())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use tch::{Device, Kind};

    use super::*;

    impl SharedMemory {
        pub fn rank(&self) -> usize {
            self.rank
        }
    }

    /// Runs `body` on a thread a rank, and returns what each gave.
    pub fn on_ranks<T: Send>(world_size: usize, body: impl Fn(SharedMemory) -> T + Sync) -> Vec<T> {
        let (id, _file) = SharedMemory::create().unwrap();
        let join = |rank| SharedMemory::join(&id, rank, world_size, false, Arc::default()).unwrap();
        std::thread::scope(|scope| {
            let (join, body) = (&join, &body);
            let ranks: Vec<_> =
                (0..world_size).map(|rank| scope.spawn(move || body(join(rank)))).collect();
            ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
        })
    }

    fn values(rank: usize, size: i64) -> Tensor {
        (Tensor::arange(size, (Kind::Float, Device::Cpu)) + rank as f64).sin()
    }

    const SIZES: [i64; 4] = [1, 37, LETTER_BYTES as i64 / 4, LETTER_BYTES as i64 + 3];

    #[test]
    fn sums_run_in_rank_order_and_gathers_stack() {
        for world_size in [2, 3, 5] {
            on_ranks(world_size, |link| {
                for size in SIZES {
                    let all: Vec<_> = (0..world_size).map(|rank| values(rank, size)).collect();
                    let mut sum = values(link.rank, size);
                    link.all_reduce(&mut sum).unwrap();
                    assert!(
                        sum.equal(&all[1..].iter().fold(all[0].copy(), |sum, next| sum + next))
                    );

                    let mut whole = Tensor::stack(&all, 0).zeros_like();
                    link.all_gather(&all[link.rank], &mut whole).unwrap();
                    assert!(whole.equal(&Tensor::stack(&all, 0)));
                }
            });
        }
    }

    #[test]
    fn a_chain_hands_tensors_forward() {
        on_ranks(3, |link| {
            for size in SIZES {
                let mut tensor = values(link.rank, size);
                if link.rank > 0 {
                    link.receive(&mut tensor, link.rank - 1).unwrap();
                }
                if link.rank < 2 {
                    link.send(&tensor, link.rank + 1).unwrap();
                }
                assert!(tensor.equal(&values(0, size)));
            }
        });
    }

    #[test]
    fn ranks_out_of_step_fail_and_do_not_mix_their_data() {
        let outcomes = on_ranks(2, |link| link.all_reduce(&mut values(0, 4 + link.rank as i64)));
        for outcome in outcomes {
            assert!(outcome.unwrap_err().to_string().contains("is in another collective"));
        }
    }

    #[test]
    fn cutting_the_lifeline_frees_a_rank_whose_peer_never_comes() {
        let (id, _file) = SharedMemory::create().unwrap();
        let lifeline = Arc::<Lifeline>::default();
        let link = SharedMemory::join(&id, 0, 2, false, lifeline.clone()).unwrap();
        let waiting = std::thread::spawn(move || link.all_reduce(&mut values(0, 4)));
        lifeline.cut();
        assert!(waiting.join().unwrap().is_err());
    }
}
