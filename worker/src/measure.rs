//! A device's ceilings, measured so that a speed can be stated as a share of what is possible.

use std::hint::black_box;
use std::time::Instant;

use crynux_protocol::description::DType;
use crynux_protocol::message::Ceilings;
use crynux_protocol::progress::Record;
use tch::Tensor;

use crate::device::{Device, kind_of};
use crate::error::Result;

const TRIALS: usize = 7;

pub fn ceilings(device: &Device, dtype: DType, progress: &Record) -> Result<Ceilings> {
    let random = |shape: &[i64]| Tensor::f_randn(shape, (kind_of(dtype), device.torch()));
    // The median of several trials, after one to warm up.
    let seconds = |repeats: usize, work: &mut dyn FnMut() -> Result<()>| -> Result<f64> {
        let mut times = Vec::new();
        for _ in 0..=TRIALS {
            device.synchronize()?;
            let started = Instant::now();
            (0..repeats).try_for_each(|_| work())?;
            device.synchronize()?;
            times.push(started.elapsed().as_secs_f64() / repeats as f64);
            progress.tick();
        }
        times[1..].sort_by(f64::total_cmp);
        Ok(times[1 + TRIALS / 2])
    };

    let (memory_bytes_per_s, side, repeats) = match *device {
        // A card's rate counts the bytes that a copy reads and those that it writes.
        Device::Cuda { .. } => {
            let bytes = 1 << 30;
            let from = random(&[bytes / dtype.bytes() as i64])?;
            let mut to = from.f_empty_like()?;
            (2.0 * bytes as f64 / seconds(20, &mut || Ok(to.f_copy_(&from)?))?, 8192, 5)
        }
        // A processor writes far more slowly than it reads, and decoding only reads.
        Device::Cpu { threads } => {
            let words: Vec<u64> = (0..64 << 20).collect();
            let mut read = || {
                read_all(&words, threads);
                Ok(())
            };
            (size_of_val(words.as_slice()) as f64 / seconds(1, &mut read)?, 256, 1)
        }
    };
    let (left, right) = (random(&[side, side])?, random(&[side, side])?.f_tr()?);
    let product = seconds(repeats, &mut || Ok(left.f_mm(&right).map(drop)?))?;
    drop((left, right));
    device.release_cached_memory()?;
    Ok(Ceilings { memory_bytes_per_s, flops_per_s: 2.0 * (side as f64).powi(3) / product })
}

fn read_all(words: &[u64], threads: usize) {
    std::thread::scope(|scope| {
        for share in words.chunks(words.len().div_ceil(threads)) {
            scope.spawn(move || black_box(share.iter().fold(0, |sum, word| sum ^ word)));
        }
    });
}
