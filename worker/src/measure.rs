//! Measures a device's memory bandwidth and FLOPS, so that a speed can be stated as a fraction of
//! the limit.

use std::hint::black_box;
use std::time::Instant;

use crynux_protocol::description::DType;
use crynux_protocol::measure::DeviceLimits;
use crynux_protocol::progress::ProgressRecord;
use tch::{Kind, Tensor};

use crate::device::{Device, kind_of};
use crate::error::Result;
use crate::sys::kernel::Address;
use crate::sys::pinned::PinnedMemory;

const TRIALS: usize = 7;

pub fn device_limits(
    device: &Device,
    dtype: DType,
    progress: &ProgressRecord,
) -> Result<DeviceLimits> {
    let random = |shape: &[i64]| Tensor::f_randn(shape, (kind_of(dtype), device.torch()));
    let seconds = |repeats, work: &mut dyn FnMut() -> _| seconds(device, progress, repeats, work);

    let matrix_rate = |kind: Kind, side: i64, repeats: usize| -> Result<f64> {
        let square = || Tensor::f_randn([side, side], (kind, device.torch()));
        let (left, right) = (square()?, square()?.f_tr()?);
        let matmul = seconds(repeats, &mut || Ok(left.f_mm(&right).map(drop)?))?;
        Ok(2.0 * (side as f64).powi(3) / matmul)
    };

    let (memory_bytes_per_s, flops_per_s) = match *device {
        // A card's rate counts the bytes that a copy reads and those that it writes.
        Device::Cuda { .. } => {
            let copy_rate = |bytes: i64| -> Result<f64> {
                let from = random(&[bytes / dtype.bytes() as i64])?;
                let mut to = from.f_empty_like()?;
                Ok(2.0 * bytes as f64 / seconds(20, &mut || Ok(to.f_copy_(&from)?))?)
            };
            // Experts may fill nearly all of the card.
            let rate = copy_rate(1 << 30).or_else(|_| copy_rate(1 << 28))?;
            (rate, matrix_rate(kind_of(dtype), 8192, 5)?)
        }
        // A processor writes far more slowly than it reads, and decoding only reads. Unless it has
        // instructions for the dtype, its best is to compute in float32.
        Device::Cpu { threads } => {
            let native = matrix_rate(kind_of(dtype), 512, 1)?;
            (read_rate(threads, progress), native.max(matrix_rate(Kind::Float, 1024, 1)?))
        }
    };
    device.release_cached_memory()?;
    Ok(DeviceLimits { memory_bytes_per_s, flops_per_s })
}

/// The rate of a plain copy from pinned memory to the card, and 0 on the CPU.
pub fn host_link_rate(device: &Device, progress: &ProgressRecord) -> Result<f64> {
    let (Some(stream), bytes) = (device.stream(), 128 << 20) else { return Ok(0.0) };
    let from = PinnedMemory::new(bytes)?;
    let to = Tensor::f_empty([bytes as i64], (Kind::Uint8, device.torch()))?;
    let mut copy = || stream.copy(Address::of(&to), from.address(), bytes);
    Ok(bytes as f64 / seconds(device, progress, 4, &mut copy)?)
}

/// The median time of `work` in several trials, after one to warm up.
fn seconds(
    device: &Device,
    progress: &ProgressRecord,
    repeats: usize,
    work: &mut dyn FnMut() -> Result<()>,
) -> Result<f64> {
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
}

/// The words of a cache line.
type CacheLine = [u64; 8];

/// The read bandwidth. It is the best of all trials, since nothing may beat a limit. A core can
/// read several streams at once almost twice as fast as one, and processors differ in the number
/// that suits them.
fn read_rate(threads: usize, progress: &ProgressRecord) -> f64 {
    let lines: Vec<CacheLine> = (0..8 << 20).map(|line| [line; 8]).collect();
    let readers = [read::<1>, read::<4>, read::<8>];
    let trials = readers.iter().cycle().take(readers.len() * TRIALS).map(|read| {
        let started = Instant::now();
        std::thread::scope(|scope| {
            let mut slices = lines.chunks(lines.len().div_ceil(threads));
            let own = slices.next();
            slices.for_each(|slice| drop(scope.spawn(|| read(slice))));
            own.into_iter().for_each(read);
        });
        progress.tick();
        size_of_val(lines.as_slice()) as f64 / started.elapsed().as_secs_f64()
    });
    trials.fold(0.0, f64::max)
}

/// One word brings in its whole line, so the width of the processor's vectors does not matter.
fn read<const STREAMS: usize>(lines: &[CacheLine]) {
    // An odd length keeps the streams out of each other's sets in the cache.
    let length = lines.len().div_ceil(STREAMS) | 1;
    let mut sum = 0;
    for index in 0..length {
        for stream in 0..STREAMS {
            sum ^= lines.get(stream * length + index).map_or(0, |line| line[0]);
        }
    }
    black_box(sum);
}
