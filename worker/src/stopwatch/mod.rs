//! Times a step and its exchanges where they run: on the host, or in the card's stream.
//!
//! Either way it keeps a log of 64-bit words: the number of exchanges, the step's start and its
//! end, and then each exchange's label, start and end.

use std::cell::RefCell;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use crynux_protocol::measure::{TimeSpan, TimedExchange};
use crynux_protocol::progress::CollectiveKind;
use tch::{Kind, Tensor};

use crate::device::Device;
use crate::error::Result;
use crate::kernels::{Build, Source, kernel_enum, source};
use crate::sys::cuda::Stream;
use crate::sys::host_memory::i64_values;
use crate::sys::kernel::{Address, Kernel};

const SOURCE: Source = source!("", "stamp.cu", Moment);
/// How many exchanges are logged on a card. A step's later ones would count as computing.
const MAX_EXCHANGES: usize = 4096;

kernel_enum! {
    enum Moment {
        Begin => BEGIN,
        End => END,
        Enter => ENTER,
        Leave => LEAVE,
    }
}

pub struct Stopwatch {
    clock: Clock,
    /// Added to the clock's nanoseconds, this gives Unix time.
    offset: i64,
}

enum Clock {
    Host { zero: Instant, log: RefCell<Vec<i64>> },
    Card { stream: Stream, stamp: Kernel, log: Tensor },
}

/// A step's log, which can be read once the device has finished the step.
pub struct StepTimings {
    log: Tensor,
    offset: i64,
}

fn build() -> Build {
    Build::new(Kind::Float, &[]).define("MAX_EXCHANGES", MAX_EXCHANGES)
}

impl Stopwatch {
    pub fn new(device: &Device) -> Result<Self> {
        let clock = match *device {
            Device::Cpu { .. } => Clock::Host { zero: Instant::now(), log: RefCell::default() },
            Device::Cuda { card, stream } => {
                let [module] = build().load(card, [SOURCE])?;
                let words = 3 + 3 * MAX_EXCHANGES as i64;
                let log = Tensor::f_zeros([words], (Kind::Int64, device.torch()))?;
                Clock::Card { stream, stamp: module.kernel("stamp")?, log }
            }
        };
        let mut stopwatch = Self { clock, offset: 0 };
        // This runs twice, since the first timing is late by whatever the card does on first use.
        for _ in 0..2 {
            stopwatch.begin()?;
            let timings = stopwatch.end()?;
            device.synchronize()?;
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            stopwatch.offset += now.as_nanos() as i64 - timings.read().0.end as i64;
        }
        Ok(stopwatch)
    }

    pub fn begin(&self) -> Result<()> {
        self.stamp(Moment::Begin, 0)
    }

    pub fn time<T>(
        &self,
        kind: CollectiveKind,
        bytes: u64,
        exchange: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.stamp(Moment::Enter, kind.label(bytes) as i64)?;
        let result = exchange()?;
        self.stamp(Moment::Leave, 0).map(|()| result)
    }

    pub fn end(&self) -> Result<StepTimings> {
        self.stamp(Moment::End, 0)?;
        let log = match &self.clock {
            Clock::Host { log, .. } => Tensor::f_from_slice(&log.borrow())?,
            Clock::Card { log, .. } => {
                log.f_to_device_(tch::Device::Cpu, Kind::Int64, true, false)?
            }
        };
        Ok(StepTimings { log, offset: self.offset })
    }

    fn stamp(&self, moment: Moment, label: i64) -> Result<()> {
        match &self.clock {
            Clock::Host { zero, log } => {
                let (now, mut log) = (zero.elapsed().as_nanos() as i64, log.borrow_mut());
                match moment {
                    Moment::Begin => *log = vec![0, now, now],
                    Moment::End => log[2] = now,
                    Moment::Enter => log.extend([label, now]),
                    Moment::Leave => {
                        log.push(now);
                        log[0] += 1;
                    }
                }
                Ok(())
            }
            Clock::Card { stream, stamp, log } => {
                stamp.launch(*stream, [1; 3], 1, &[&Address::of(log), &(moment as i32), &label])
            }
        }
    }
}

impl StepTimings {
    pub fn read(&self) -> (TimeSpan, Vec<TimedExchange>) {
        let words: Vec<i64> = i64_values(&self.log).collect();
        let span = |start: i64, end: i64| TimeSpan {
            start: (start + self.offset) as u64,
            end: (end + self.offset) as u64,
        };
        let entries = words[3..].as_chunks().0.iter().take(words[0] as usize);
        let exchanges = entries.filter_map(|&[label, start, end]| {
            let (kind, bytes) = CollectiveKind::of_label(label as u64)?;
            Some(TimedExchange { kind, bytes, span: span(start, end) })
        });
        (span(words[1], words[2]), exchanges.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::test_support::{WITH_TURING, assert_compiles, assert_kernels_exist};

    #[test]
    fn the_stamp_compiles_for_every_card() {
        for architecture in WITH_TURING {
            let binary = assert_compiles(&build(), SOURCE, architecture);
            assert_kernels_exist(include_str!("mod.rs"), &[binary]);
        }
    }
}
