//! Kills and stops real CPU ranks at seeded moments, and checks that nothing else changes: not a
//! task's bytes, not a survivor's process, and not what the processes hold.
//!
//! It is a program of its own so that its descriptors, threads and memory are the launcher's alone.

mod batch;
mod counts;
mod faults;
mod harness;
mod heap;
mod leaks;
mod model;

use std::time::{Duration, Instant};

use clap::Parser;
use crynux_protocol::plan::Numerics;
use crynux_tests::{Mode, Random};

use counts::FaultCounts;
use faults::{Kind, Moment};
use harness::{Group, Harness};

const GROUPS: [Group; 4] = [
    Group { mode: Mode::TensorParallel, ranks: 2, numerics: Numerics::Reference },
    Group { mode: Mode::DeviceMap, ranks: 3, numerics: Numerics::Reference },
    Group { mode: Mode::TensorParallel, ranks: 3, numerics: Numerics::Invariant },
    Group { mode: Mode::DeviceMap, ranks: 2, numerics: Numerics::Invariant },
];

/// Kills and stops CPU ranks, and checks that every task keeps its bytes.
#[derive(Parser)]
struct Options {
    /// At least this many processes are killed or stopped
    #[arg(long, value_name = "N", default_value_t = 200)]
    faults: usize,

    /// Decides the model, the tasks, the victims and the order of the faults
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,

    /// The engine's; each stop takes once or twice this long to be found
    #[arg(long, value_name = "SECONDS", default_value_t = 2, value_parser = 1..=3600)]
    step_timeout: i64,

    /// Print each round, and what the engine says of it
    #[arg(long)]
    verbose: bool,
}

fn main() {
    let options = Options::parse();
    // glibc otherwise keeps tens of megabytes of a rank's freed tensors, in which a leak could hide.
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("MALLOC_MMAP_THRESHOLD_", "65536") };
    if options.verbose {
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    }
    let (started, mut random) = (Instant::now(), Random(options.seed));
    let folder = model::write(&mut random);
    // As five and four share no factor, a few rounds meet each, and twenty meet every pair.
    let (moments, kinds) = (random.shuffled(Moment::ALL), random.shuffled(Kind::ALL));
    let mut rounds = moments.iter().cycle().zip(kinds.iter().cycle());

    let mut counts = FaultCounts::default();
    let step_timeout = Duration::from_secs(options.step_timeout.unsigned_abs());
    for (index, group @ Group { mode, ranks, numerics }) in GROUPS.into_iter().enumerate() {
        let mut harness = Harness::start(folder.path(), group, step_timeout, random.fork());
        let (start, goal) = (counts.faults(), options.faults * (index + 1) / GROUPS.len());
        while let Some((&moment, &kind)) = (counts.faults() < goal).then(|| rounds.next()).flatten()
        {
            // A leak shows only in a process that lives through many recoveries.
            if ranks > 2 && 2 * counts.faults() >= start + goal {
                harness.spare_a_rank();
            }
            tracing::info!("{ranks} ranks, {mode:?}: {kind:?} at {moment:?}");
            faults::inject(&mut harness, moment, kind, &mut counts);
        }
        println!("{}, {ranks} ranks, {numerics:?}: {}", mode.key(), harness.finish());
    }
    println!("\n{counts}\nseed {}, {:.0?}", options.seed, started.elapsed());
}
