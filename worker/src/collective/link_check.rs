//! Sends known values over every link, before any result depends on it.
//!
//! NCCL connects peers at first use, so a clean join proves little. Broken peer copies can give
//! zeros with no error, and sometimes only for large messages.

use crynux_protocol::failure::FailureKind;
use crynux_protocol::plan::Mode;
use tch::{Kind, Tensor};

use super::Group;
use crate::device::Device;
use crate::error::Result;

/// The message sizes in float32 elements: 1 KiB and 4 MiB.
const SIZES: [i64; 2] = [1 << 8, 1 << 20];

pub fn run(group: &Group, device: &Device, mode: Mode) -> Result<()> {
    let (rank, world_size) = (group.rank(), group.world_size());
    if world_size == 1 {
        return Ok(());
    }
    for size in SIZES {
        // Small integers, whose sums are exact in any order.
        let pattern = Tensor::f_arange(size, (Kind::Float, device.torch()))?.f_remainder(251)?;
        let of_rank = |rank: usize| pattern.f_add_scalar(rank as i64 + 1);
        let expect = |what: &str, got: &Tensor, wanted: &Tensor| -> Result<()> {
            if got.f_equal(wanted)? {
                return Ok(());
            }
            let message = format!("{what} of {} bytes gave wrong values", size * 4);
            Err(FailureKind::Corruption.because(message).into())
        };
        match mode {
            Mode::TensorParallel => {
                let all =
                    (0..world_size).map(of_rank).collect::<std::result::Result<Vec<_>, _>>()?;
                let all = Tensor::f_stack(&all, 0)?;
                let mut sum = of_rank(rank)?;
                // Both collectives run before either check, so that no peer is left waiting.
                let gathered = group.all_gather(&sum)?;
                group.all_reduce(&mut sum)?;
                expect("an all-gather", &gathered, &all)?;
                expect("an all-reduce", &sum, &all.f_sum_dim_intlist(0, false, None)?)?;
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
    device.synchronize()
}

#[cfg(test)]
mod tests {
    use super::super::faulty::Faulty;
    use super::super::shared_memory::tests::on_ranks;
    use super::*;

    fn last_ranks_verdict(mode: Mode, corrupted_byte: usize) -> Option<FailureKind> {
        let verdicts = on_ranks(2, |link| {
            let rank = link.rank();
            let group = Group::over(Box::new(Faulty(link, corrupted_byte)), rank, 2);
            run(&group, &Device::Cpu { threads: 1 }, mode).err().map(|error| error.0.kind)
        });
        verdicts[1]
    }

    #[test]
    fn one_wrong_bit_in_a_large_message_is_found() {
        for mode in [Mode::TensorParallel, Mode::DeviceMap] {
            assert_eq!(last_ranks_verdict(mode, usize::MAX), None);
            assert_eq!(last_ranks_verdict(mode, 600 << 10), Some(FailureKind::Corruption));
        }
    }
}
