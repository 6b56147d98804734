//! Sends known values over every link, before any result depends on it.
//!
//! NCCL connects peers at first use, so a clean join proves little. Broken peer copies can give
//! zeros with no error, and sometimes only for large messages.

use crynux_protocol::failure::FailureKind;
use crynux_protocol::links::LinkSpeed;
use crynux_protocol::plan::Mode;
use tch::{Kind, Tensor};

use super::{Group, timing};
use crate::device::Device;
use crate::error::Result;
use crate::sys::segment::CHUNK_BYTES;

/// The bytes that are gathered for timing: a token's hidden state in a 32B model, and a chunk of a
/// prompt's. Each has the most repeats that are worth their time.
const TIMED: [(usize, f64); 2] = [(10 << 10, 256.0), (16 << 20, 8.0)];
/// About how long each size is timed for.
const TIMING_SECONDS: f64 = 0.01;

/// The bytes of a small message, and of one that goes round the ring of chunks: three between
/// cards, and two smaller ones between CPU ranks.
fn message_bytes(device: &Device) -> [usize; 2] {
    match device {
        Device::Cuda { .. } => [1 << 10, 8 << 20],
        Device::Cpu { .. } => [1 << 10, 3 * CHUNK_BYTES],
    }
}

/// Returns once the device is done. `sums` says whether the transport has an all-reduce.
pub fn run(group: &Group, device: &Device, mode: Mode, sums: bool) -> Result<()> {
    let (rank, world_size) = (group.rank(), group.world_size());
    if world_size == 1 {
        return Ok(());
    }
    // Every collective runs before the verdict, so that no peer is left waiting.
    let mut wrong = Vec::new();
    for bytes in message_bytes(device) {
        let size = (bytes / size_of::<f32>()) as i64;
        // Small integers, whose sums are exact in any order.
        let pattern = Tensor::f_arange(size, (Kind::Float, device.torch()))?.f_remainder(1021)?;
        let of_rank = |rank: usize| pattern.f_add_scalar(rank as i64 + 1);
        let mut expect = |what: &str, got: &Tensor, wanted: &Tensor| -> Result<()> {
            let message = || format!("{what} of {bytes} bytes gave wrong values");
            wrong.extend((!got.f_equal(wanted)?).then(message));
            Ok(())
        };
        match mode {
            Mode::TensorParallel => {
                let all =
                    (0..world_size).map(of_rank).collect::<std::result::Result<Vec<_>, _>>()?;
                let (all, mut own) = (Tensor::f_stack(&all, 0)?, of_rank(rank)?);
                // Memory from the allocator could still hold another transport's right answer.
                let mut gathered = all.f_zeros_like()?;
                group.all_gather_into(&own, &mut gathered)?;
                expect("an all-gather", &gathered, &all)?;
                if sums {
                    group.all_reduce(&mut own)?;
                    expect("an all-reduce", &own, &all.f_sum_dim_intlist(0, false, None)?)?;
                }
            }
            Mode::DeviceMap => {
                if let Some(previous) = rank.checked_sub(1) {
                    let mut received = pattern.f_zeros_like()?;
                    group.receive(&mut received, previous)?;
                    expect(
                        &format!("a copy from rank {previous}"),
                        &received,
                        &of_rank(previous)?,
                    )?;
                }
                if rank + 1 < world_size {
                    group.send(&of_rank(rank)?, rank + 1)?;
                }
            }
        }
    }
    device.synchronize()?;
    group.finish_work()?;
    wrong.first().map_or(Ok(()), |message| Err(FailureKind::Corruption.because(message).into()))
}

/// Times the all-gathers of a group on cards.
pub fn time(group: &Group, device: &Device) -> Result<LinkSpeed> {
    let (ranks, options) = (group.world_size(), (Kind::Float, device.torch()));
    let mut speeds = Vec::new();
    for (bytes, most_repeats) in TIMED {
        let elements = (bytes / size_of::<f32>() / ranks) as i64;
        let part = Tensor::f_ones([elements], options)?;
        let mut whole = group.all_gather(&part)?;
        let mut time = |repeats| {
            let run = || group.all_gather_into(&part, &mut whole);
            timing::seconds_per_run(group, device, [1, repeats], run)
        };
        // All ranks must repeat alike, so the slowest one's first time decides.
        let once = group.all_gather(&Tensor::f_full([1], time(1)?, options)?)?;
        let once = once.f_max()?.f_double_value(&[])?;
        group.finish_work()?;
        let seconds = match (TIMING_SECONDS / once).min(most_repeats) as u64 {
            0 | 1 => once,
            repeats => time(repeats)?,
        };
        speeds.push((seconds, ((ranks - 1) * size_of::<f32>()) as f64 * elements as f64 / seconds));
    }
    group.finish_work()?;
    Ok(LinkSpeed { latency_s: speeds[0].0, bytes_per_s: speeds[1].1 })
}

#[cfg(test)]
mod tests {
    use super::super::faulty::Faulty;
    use super::super::shared_memory::tests::on_ranks;
    use super::*;

    fn last_ranks_verdict(mode: Mode, corrupted_byte: usize) -> Option<FailureKind> {
        let verdicts = on_ranks(2, |link| {
            let rank = link.rank();
            let (device, link) = (Device::Cpu { threads: 1 }, Faulty(link, corrupted_byte));
            let group = Group::over(&device, std::rc::Rc::new(link), [rank, 2]);
            run(&group, &device, mode, true).err().map(|error| error.0.kind)
        });
        verdicts[1]
    }

    #[test]
    fn one_wrong_bit_in_a_large_message_is_found() {
        for mode in [Mode::TensorParallel, Mode::DeviceMap] {
            assert_eq!(last_ranks_verdict(mode, usize::MAX), None);
            // The second is in the chunk that takes the first one's place.
            for byte in [600 << 10, 2 * CHUNK_BYTES] {
                assert_eq!(last_ranks_verdict(mode, byte), Some(FailureKind::Corruption));
            }
        }
    }
}
