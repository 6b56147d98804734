//! What drafts cost, learned from the times of recent steps.
//!
//! It depends on the device, the links, the model and the contexts, and so cannot be estimated from
//! the arithmetic: checking eight positions may take a tenth more than one, or three times as long.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// A time is the median of the last few, since any one may include a graph's capture or a stall.
const MIN_SAMPLES: usize = 3;
const MAX_SAMPLES: usize = 5;
/// After this many steps a plain step is timed again. Other costs are then taken for ever less, so
/// that one which was measured under worse conditions gets another try.
const MAX_AGE: u64 = 256;
/// A pass may have twice the positions of the longest that has been timed, and at first these drafts.
const FIRST_DRAFTS: usize = 3;
/// Shorter contexts share their times, and so do longer ones up to each power of two.
const SHORT_CONTEXT: usize = 4096;
/// Until they are measured: a pass has a fixed part that takes as long as this many positions, and
/// one with drafts waits for the launcher. The latter two are in plain steps.
const FIXED_POSITIONS: f32 = 40.0;
const ROUND_TRIP: f32 = 0.05;
const DRAFT_ROUND: f32 = 0.12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchSize {
    pub rows: usize,
    /// The positions that they attend to, in all.
    pub context: usize,
}

/// A step for a batch of generated positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchStep {
    pub size: BatchSize,
    pub work: BatchWork,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BatchWork {
    Plain,
    Verify { positions: usize },
    Draft { rounds: usize },
}

#[derive(Default)]
pub struct Timings {
    /// A plain step's are in seconds, and the others' in plain steps of such a batch.
    samples: BTreeMap<BatchStep, Samples>,
    steps: u64,
}

#[derive(Default)]
struct Samples {
    latest: VecDeque<f32>,
    last_step: u64,
}

/// The costs for one batch, in plain steps.
pub struct DraftCosts {
    rows: usize,
    /// The measured sizes and their costs in order, from that of a plain step on.
    verify: Vec<(usize, f32)>,
    draft: Vec<(usize, f32)>,
}

/// Larger sizes share a time with their neighbours: 12, 16, 24, 32, 48 and 64.
fn rounded_up(size: usize) -> usize {
    if size <= 8 { size } else { size.next_multiple_of(size.next_power_of_two() / 4) }
}

impl BatchSize {
    fn rounded_up(self) -> Self {
        let context = self.context.max(SHORT_CONTEXT).next_power_of_two();
        Self { rows: rounded_up(self.rows), context }
    }
}

impl Samples {
    fn median(&self) -> Option<f32> {
        let mut sorted = Vec::from(self.latest.clone());
        sorted.sort_by(f32::total_cmp);
        (sorted.len() >= MIN_SAMPLES).then(|| sorted[(sorted.len() - 1) / 2])
    }
}

impl Timings {
    pub fn record(&mut self, BatchStep { size, work }: BatchStep, time: Duration) {
        let size = size.rounded_up();
        let (work, unit) = match work {
            BatchWork::Plain => (work, Some(1.0)),
            BatchWork::Verify { positions } => {
                (BatchWork::Verify { positions: rounded_up(positions) }, self.plain_seconds(size))
            }
            BatchWork::Draft { .. } => (work, self.plain_seconds(size)),
        };
        self.steps += 1;
        if let Some(unit) = unit.filter(|&unit| unit > 0.0) {
            let samples = self.samples.entry(BatchStep { size, work }).or_default();
            let sample = time.as_secs_f32() / unit;
            if self.steps - std::mem::replace(&mut samples.last_step, self.steps) >= MAX_AGE {
                samples.latest.iter_mut().for_each(|old| *old = sample);
            }
            samples.latest.truncate(MAX_SAMPLES - 1);
            samples.latest.push_front(sample);
        }
        let is_recent = |samples: &Samples| self.steps - samples.last_step < MAX_AGE;
        self.samples.retain(|timed, samples| timed.work != BatchWork::Plain || is_recent(samples));
    }

    fn plain_seconds(&self, size: BatchSize) -> Option<f32> {
        self.samples.get(&BatchStep { size, work: BatchWork::Plain })?.median()
    }

    /// `None` until plain steps of such a batch have been timed.
    pub fn costs(&self, size: BatchSize) -> Option<DraftCosts> {
        let (rows, size) = (size.rows, size.rounded_up());
        self.plain_seconds(size)?;
        let mut costs = DraftCosts { rows, verify: vec![(rows, 1.0)], draft: vec![(0, 0.0)] };
        let own = self.samples.iter().filter(|(timed, _)| timed.size == size);
        for (timed, samples) in own {
            let Some(cost) = samples.median() else { continue };
            let share = MAX_AGE as f32 / (self.steps - samples.last_step).max(MAX_AGE) as f32;
            match timed.work {
                BatchWork::Verify { positions } if positions > rows => {
                    costs.verify.push((positions, 1.0 + share * (cost - 1.0).max(0.0)));
                }
                BatchWork::Draft { rounds } => costs.draft.push((rounds, share * cost)),
                BatchWork::Plain | BatchWork::Verify { .. } => {}
            }
        }
        Some(costs)
    }
}

impl DraftCosts {
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The most drafts that a pass may have, so that a first try costs little if they are dear.
    pub fn max_drafts(&self) -> usize {
        let longest = self.verify.last().map_or(0, |&(positions, _)| positions);
        (2 * longest).max(self.rows + FIRST_DRAFTS) - self.rows
    }

    /// A pass with this many drafts over all its rows.
    pub fn verify(&self, drafts: usize) -> f32 {
        let positions = rounded_up(self.rows + drafts);
        let guess = ROUND_TRIP
            + (FIXED_POSITIONS + positions as f32) / (FIXED_POSITIONS + self.rows as f32);
        // Half the slope, so that longer spans get tried.
        interpolate(&self.verify, positions, 0.5).unwrap_or(guess)
    }

    /// A step in which the ranks draft this many tokens for each task.
    pub fn draft(&self, rounds: usize) -> f32 {
        interpolate(&self.draft, rounds, 1.0).unwrap_or(DRAFT_ROUND * rounds as f32)
    }
}

/// Past the last point, the line goes on with this share of its average slope. `None` if there is
/// only the first point.
fn interpolate(points: &[(usize, f32)], size: usize, slope_share: f32) -> Option<f32> {
    let slope = |from: (usize, f32), to: (usize, f32)| (to.1 - from.1) / (to.0 - from.0) as f32;
    let (from, slope) = match points.windows(2).find(|pair| size <= pair[1].0) {
        Some(pair) => (pair[0], slope(pair[0], pair[1])),
        None => {
            let &[first, .., last] = points else { return None };
            (last, slope_share * slope(first, last))
        }
    };
    Some(from.1 + slope * (size - from.0) as f32)
}
