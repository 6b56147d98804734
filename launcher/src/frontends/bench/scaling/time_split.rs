//! Splits the ranks' timelines into compute, communication and waiting.
//!
//! The last rank to reach a collective waits for nobody, so the shortest time that any rank spent
//! in it is communication, and the rest of each rank's is waiting. So is the time between steps.
//! No two ranks' clocks are compared.

use std::collections::HashMap;

use crynux_protocol::measure::{StepKind, TimedExchange, Timeline};
use crynux_protocol::progress::CollectiveKind;

use super::report::TimeSplit;

/// Identifies one collective across the timelines of the ranks that take part.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct CollectiveId {
    step: (u64, u64),
    /// `None` if the whole group takes part.
    sending_stage: Option<usize>,
    /// Its index among the step's collectives between the same ranks.
    number: usize,
}

/// The mean step of a `kind` for each rank of one group, from each rank's steps in order.
pub fn split(group: &[Vec<Timeline>], kind: StepKind) -> Vec<TimeSplit> {
    let mut shortest = HashMap::new();
    for (rank, steps) in group.iter().enumerate() {
        for (collective, time) in steps.iter().flat_map(|step| collectives(rank, step)) {
            shortest.entry(collective).and_modify(|it| *it = time.min(*it)).or_insert(time);
        }
    }
    let of_rank = |(rank, steps): (usize, &Vec<Timeline>)| {
        let (mut compute, mut communication, mut waiting, mut count) = (0, 0, 0, 0);
        let runs = steps.chunk_by(|one, next| one.kind == next.kind);
        for run in runs.filter(|run| run[0].kind == kind) {
            for step in run {
                let mut in_collectives = 0;
                for (collective, time) in collectives(rank, step) {
                    in_collectives += time;
                    communication += shortest[&collective];
                    waiting += time - shortest[&collective];
                }
                compute += step.span.nanoseconds().saturating_sub(in_collectives);
            }
            let gaps = run.windows(2).map(|it| it[1].span.start.saturating_sub(it[0].span.end));
            waiting += gaps.sum::<u64>();
            count += run.len();
        }
        let mean = |nanoseconds: u64| nanoseconds as f64 / 1e6 / count.max(1) as f64;
        TimeSplit {
            compute_ms: mean(compute),
            communication_ms: mean(communication),
            waiting_ms: mean(waiting),
        }
    };
    group.iter().enumerate().map(of_rank).collect()
}

fn collectives(rank: usize, step: &Timeline) -> impl Iterator<Item = (CollectiveId, u64)> {
    let mut counts = HashMap::new();
    step.exchanges.iter().map(move |&TimedExchange { kind, span, .. }| {
        let sending_stage = match kind {
            CollectiveKind::Send => Some(rank),
            CollectiveKind::Receive => rank.checked_sub(1),
            _ => None,
        };
        let number = *counts.entry(sending_stage).and_modify(|it| *it += 1).or_insert(0);
        let collective =
            CollectiveId { step: (step.generation, step.number), sending_stage, number };
        (collective, span.nanoseconds())
    })
}

#[cfg(test)]
mod tests {
    use CollectiveKind::{AllReduce, Receive, Send};
    use crynux_protocol::measure::TimeSpan;

    use super::*;

    /// Times are in milliseconds.
    fn step(number: u64, [start, end]: [u64; 2], exchanges: &[(CollectiveKind, u64)]) -> Timeline {
        let span = |start, end| TimeSpan { start: start * 1_000_000, end: end * 1_000_000 };
        let timed =
            |&(kind, time)| TimedExchange { kind, bytes: 4, span: span(start, start + time) };
        let exchanges = exchanges.iter().map(timed).collect();
        Timeline {
            generation: 1,
            number,
            kind: StepKind::Decode,
            span: span(start, end),
            exchanges,
        }
    }

    fn decoding(group: &[Vec<Timeline>]) -> Vec<[f64; 3]> {
        let parts = |it: TimeSplit| [it.compute_ms, it.communication_ms, it.waiting_ms];
        split(group, StepKind::Decode).into_iter().map(parts).collect()
    }

    #[test]
    fn the_early_rank_waits_whatever_its_clock_says() {
        let early = vec![step(0, [0, 20], &[(AllReduce, 9), (AllReduce, 2)])];
        let late = vec![step(0, [500, 520], &[(AllReduce, 1), (AllReduce, 3)])];
        assert_eq!(decoding(&[early, late]), [[9.0, 3.0, 8.0], [16.0, 3.0, 1.0]]);
    }

    #[test]
    fn stages_communicate_in_pairs_and_wait_between_steps() {
        let first = vec![step(0, [0, 6], &[(Send, 1)]), step(1, [10, 16], &[(Send, 1)])];
        let middle = |n, span| step(n, span, &[(Receive, 6), (Send, 2)]);
        let middle = vec![middle(0, [0, 10]), middle(1, [10, 20])];
        let last = vec![step(0, [0, 12], &[(Receive, 10)]), step(1, [12, 22], &[(Receive, 8)])];
        let wanted = [[5.0, 1.0, 2.0], [2.0, 3.0, 5.0], [2.0, 2.0, 7.0]];
        assert_eq!(decoding(&[first, middle, last]), wanted);
    }
}
