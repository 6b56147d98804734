//! The summary of a set of times.

use std::time::Duration;

use serde::Serialize;

/// In milliseconds. Percentiles are interpolated, as NumPy's are.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Latency {
    pub mean: f64,
    pub median: f64,
    pub p99: f64,
    pub max: f64,
}

impl Latency {
    pub fn of(times: impl IntoIterator<Item = Duration>) -> Option<Self> {
        let mut sorted = Vec::from_iter(times.into_iter().map(|it| it.as_nanos() as f64 / 1e6));
        sorted.sort_by(f64::total_cmp);
        let max = *sorted.last()?;
        let percentile = |share: f64| {
            let position = share * (sorted.len() - 1) as f64;
            let (below, above) = (sorted[position as usize], sorted[position.ceil() as usize]);
            below + (above - below) * position.fract()
        };
        let mean = sorted.iter().sum::<f64>() / sorted.len() as f64;
        Some(Self { mean, median: percentile(0.5), p99: percentile(0.99), max })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(milliseconds: impl IntoIterator<Item = u64>) -> Option<Latency> {
        Latency::of(milliseconds.into_iter().map(Duration::from_millis))
    }

    #[test]
    fn one_stall_in_many_shows_in_the_mean_and_the_longest() {
        let times = [1010].into_iter().chain((0..100).rev());
        let Latency { mean, median, p99, max } = of(times).unwrap();
        assert_eq!([mean, median, p99, max], [5960.0 / 101.0, 50.0, 99.0, 1010.0]);
    }

    #[test]
    fn few_times_are_interpolated_and_none_give_nothing() {
        assert_eq!(of([100, 0]), Some(Latency { mean: 50.0, median: 50.0, p99: 99.0, max: 100.0 }));
        assert_eq!(of([7]), Some(Latency { mean: 7.0, median: 7.0, p99: 7.0, max: 7.0 }));
        assert_eq!(of([]), None);
    }
}
