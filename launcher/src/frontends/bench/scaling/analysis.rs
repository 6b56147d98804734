//! Finds stragglers, explains poor scaling efficiency and recommends a mode.

use super::report::{PhaseStats, Point, Recommendation, Recommendations, ScalingMode, Straggler};
use crate::frontends::bench::{Workload, median};

const GOOD_EFFICIENCY: f64 = 0.8;
/// Healthy ranks differ by less, even where their fractions of the work are only estimated.
const STRAGGLER_RATIO: f64 = 1.3;
/// More ranks are recommended only for a gain that is beyond a measurement's noise.
const MIN_GAIN: f64 = 1.05;

/// The rank that is slower than the others' median in both phases, and by how much. `costs` has
/// each rank's planned work in a step of each phase: more of it excuses a rank, and less does not
/// count against one, since a step also has fixed costs.
pub fn straggler(phases: [&PhaseStats; 2], costs: &[[f64; 2]]) -> Option<(usize, f64)> {
    let slowdown_in = |phase: usize, rank: usize| {
        let time = |rank: usize| phases[phase].ranks[rank].compute_ms;
        let allowance =
            |other: usize| time(other) * (costs[rank][phase] / costs[other][phase]).max(1.0);
        let others: Vec<_> = (0..costs.len()).filter(|&it| it != rank).map(allowance).collect();
        if others.contains(&0.0) || others.is_empty() { 1.0 } else { time(rank) / median(others) }
    };
    let slowdowns = (0..costs.len()).map(|it| (it, slowdown_in(0, it).min(slowdown_in(1, it))));
    slowdowns.max_by(|one, other| one.1.total_cmp(&other.1)).filter(|it| it.1 >= STRAGGLER_RATIO)
}

/// Fills in the point's efficiencies and their causes. `contention` says what its ranks must share.
pub fn fill_efficiency(point: &mut Point, first: &Point, contention: Option<&str>) {
    let growth = point.ranks as f64 / first.ranks as f64;
    for (stats, base) in [(&mut point.prefill, &first.prefill), (&mut point.decode, &first.decode)]
    {
        stats.efficiency = stats.tokens_per_s / (growth * base.tokens_per_s);
        if stats.efficiency < GOOD_EFFICIENCY {
            stats.likely_cause = Some(match (&point.straggler, contention) {
                (Some(Straggler { rank, .. }), _) => format!("rank {rank} is slower than the rest"),
                (None, Some(contention)) => contention.into(),
                (None, None) => largest_loss(stats, point.mode),
            });
        }
    }
}

fn largest_loss(stats: &PhaseStats, mode: ScalingMode) -> String {
    let mean = |part: usize| {
        stats.ranks.iter().map(|rank| rank.shares()[part]).sum::<f64>() / stats.ranks.len() as f64
    };
    let [compute, communication, waiting] = [0, 1, 2].map(mean);
    // Had it gone as fast as on the first point, computing would have taken this much less.
    let slower_compute = compute - stats.efficiency;
    let percent = |share: f64| format!("{:.0}%", share * 100.0);
    if slower_compute >= communication.max(waiting) {
        let why = match mode {
            ScalingMode::TensorParallel => {
                "its shards are too small to fill it, or all ranks share one memory bus or power supply"
            }
            _ => "all ranks share one memory bus, processor or power supply",
        };
        format!("each rank computes more slowly than it did alone: {why}")
    } else if communication >= waiting {
        format!(
            "communication takes {} of the time; `bench collectives` times the links, and `doctor` \
             checks them",
            percent(communication)
        )
    } else {
        let why = match mode {
            ScalingMode::DeviceMap => "stages are uneven, or too few tasks keep them busy",
            _ => "steps are so short that launching and synchronising them takes most of each",
        };
        format!("ranks wait for {} of the time: {why}", percent(waiting))
    }
}

/// `points` are in order of their ranks, and there is at least one.
pub fn recommend(points: &[Point], workload: Workload) -> Recommendations {
    let (prompt, new) = (f64::from(workload.prompt_tokens), f64::from(workload.new_tokens));
    let tasks_per_s = |it: &Point| {
        1.0 / (prompt / it.prefill.tokens_per_s + (new - 1.0) / it.decode.tokens_per_s)
    };
    let best_by = |speed: &dyn Fn(&Point) -> f64| {
        let is_better = |next: &Point, best: &Point| {
            speed(next) > speed(best) * if next.ranks > best.ranks { MIN_GAIN } else { 1.0 }
        };
        let best =
            points.iter().fold(&points[0], |best, it| if is_better(it, best) { it } else { best });
        let speed_up = speed(best) / speed(&points[0]);
        Recommendation {
            mode: best.mode,
            ranks: best.ranks,
            options: best.options.clone(),
            speed_up,
        }
    };
    // The other modes cannot make one task faster, so any gain of theirs is noise.
    let alone =
        |it: &Point| match it.mode == ScalingMode::TensorParallel || std::ptr::eq(it, &points[0]) {
            true => tasks_per_s(it) / it.tasks as f64,
            false => 0.0,
        };
    Recommendations { for_one_task: best_by(&alone), for_many_tasks: best_by(&tasks_per_s) }
}

#[cfg(test)]
mod tests {
    use ScalingMode::{DeviceMap, Replicas, TensorParallel};

    use super::super::report::TimeSplit;
    use super::*;

    fn stats(tokens_per_s: f64, ranks: &[[f64; 3]]) -> PhaseStats {
        let split = |&[compute_ms, communication_ms, waiting_ms]: &[f64; 3]| TimeSplit {
            compute_ms,
            communication_ms,
            waiting_ms,
        };
        PhaseStats {
            tokens_per_s,
            ranks: ranks.iter().map(split).collect(),
            ..PhaseStats::default()
        }
    }

    fn point(mode: ScalingMode, ranks: usize, tokens_per_s: f64, split: [f64; 3]) -> Point {
        let (prefill, tasks) = (
            stats(tokens_per_s, &vec![split; ranks]),
            if mode == TensorParallel { 1 } else { ranks },
        );
        let (decode, options) = (prefill.clone(), String::new());
        Point { mode, ranks, tasks, options, prefill, decode, straggler: None }
    }

    #[test]
    fn a_straggler_is_slow_for_its_work_in_both_phases() {
        let computing = |times: [f64; 3]| stats(1.0, &times.map(|time| [time, 0.0, 0.0]));
        let (even, uneven) = (computing([2.0, 2.1, 2.0]), computing([2.0, 4.0, 2.0]));
        let (equal, weighted) = ([[1.0; 2]; 3], [[1.0; 2], [2.0; 2], [1.0; 2]]);
        assert_eq!(straggler([&uneven, &uneven], &equal), Some((1, 2.0)));
        assert_eq!(straggler([&uneven, &uneven], &weighted), None);
        assert_eq!(straggler([&uneven, &even], &equal), None);
        assert_eq!(straggler([&even, &even], &weighted), None);
    }

    #[test]
    fn the_largest_loss_is_named_under_eighty_percent() {
        let first = point(DeviceMap, 1, 100.0, [1.0, 0.0, 0.0]);
        let cause = |mode, tokens_per_s, split, contention| {
            let mut point = point(mode, 2, tokens_per_s, split);
            fill_efficiency(&mut point, &first, contention);
            assert_eq!(point.decode.efficiency, tokens_per_s / 200.0);
            point.decode.likely_cause.unwrap_or_default()
        };
        assert_eq!(cause(TensorParallel, 160.0, [8.0, 2.0, 0.0], Some("one card")), "");
        assert_eq!(cause(TensorParallel, 100.0, [5.0, 4.0, 1.0], Some("one card")), "one card");
        for (mode, split, wanted) in [
            (TensorParallel, [5.0, 4.0, 1.0], "communication takes 40%"),
            (DeviceMap, [5.0, 1.0, 4.0], "wait for 40% of the time: stages"),
            (Replicas, [9.0, 0.0, 1.0], "computes more slowly"),
        ] {
            let cause = cause(mode, 100.0, split, None);
            assert!(cause.contains(wanted), "{cause}");
        }
    }

    #[test]
    fn one_task_wants_tensor_parallel_and_many_want_replicas_if_either_helps() {
        let workload = Workload { prompt_tokens: 8, new_tokens: 9, tasks: 1, runs: 1 };
        let advice = |sharded, replicated| {
            let points =
                [(DeviceMap, 1, 100.0), (TensorParallel, 2, sharded), (Replicas, 2, replicated)];
            let points = points.map(|(mode, ranks, rate)| point(mode, ranks, rate, [1.0; 3]));
            let Recommendations { for_one_task, for_many_tasks } = recommend(&points, workload);
            [for_one_task, for_many_tasks].map(|choice| (choice.mode, choice.ranks))
        };
        assert_eq!(advice(150.0, 190.0), [(TensorParallel, 2), (Replicas, 2)]);
        assert_eq!(advice(90.0, 230.0), [(DeviceMap, 1), (Replicas, 2)]);
        assert_eq!(advice(103.0, 104.0), [(DeviceMap, 1); 2]);
    }
}
