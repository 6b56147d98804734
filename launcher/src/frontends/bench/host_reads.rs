//! What decoding reads of the experts in host memory, beside the link's rate.

use std::fmt;

use crynux_protocol::measure::HostReads;
use serde::Serialize;

use crate::util::units::Bytes;

#[derive(Debug, Serialize)]
pub struct HostReadsReport {
    pub bytes_per_token: u64,
    /// The share of the needed experts that were on the card.
    pub hit_rate: f64,
    /// The share of the others that stayed there, each in place of another.
    pub swap_rate: f64,
    /// While experts were being copied.
    pub bytes_per_s: f64,
    /// The measured rate of a plain copy from pinned memory.
    pub link_bytes_per_s: f64,
    /// The speed if a step took only the time that its bytes take at that rate.
    pub limit_tokens_per_s: f64,
    pub share_of_limit: f64,
}

impl HostReadsReport {
    /// `ranks` are those that a step of `batch` tokens passes in turn, while `concurrent` tokens are
    /// under way. `None` if they have no experts in host memory.
    pub fn new(
        ranks: &[HostReads],
        [batch, concurrent]: [usize; 2],
        tokens_per_s: f64,
    ) -> Option<Self> {
        let ranks = || ranks.iter().filter(|rank| rank.passes > 0);
        let sum = |figure: fn(&HostReads) -> f64| ranks().map(figure).sum::<f64>();
        let ratio = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let link_bytes_per_s = ranks().map(|rank| rank.link_bytes_per_s).min_by(f64::total_cmp)?;
        let step_bytes = sum(|it| it.bytes as f64 / it.passes as f64);
        let (missed, limit) = (sum(|it| it.missed as f64), link_bytes_per_s / step_bytes);
        let limit_tokens_per_s = concurrent as f64 * limit;
        Some(Self {
            bytes_per_token: step_bytes as u64 / batch as u64,
            hit_rate: 1.0 - ratio(missed, sum(|it| it.needed as f64)),
            swap_rate: ratio(sum(|it| it.swapped as f64), missed),
            bytes_per_s: ratio(sum(|it| it.bytes as f64), sum(|it| it.seconds)),
            link_bytes_per_s,
            limit_tokens_per_s,
            share_of_limit: tokens_per_s / limit_tokens_per_s,
        })
    }
}

impl fmt::Display for HostReadsReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "host     {:8.1} GB/s      {:3.0}% of the link's measured {:.1} GB/s, while experts are read",
            self.bytes_per_s / 1e9,
            self.bytes_per_s / self.link_bytes_per_s * 100.0,
            self.link_bytes_per_s / 1e9
        )?;
        write!(
            f,
            "link     {:8.1} tokens/s  {} a token at a hit rate of {:.0}%; decode is at {:.0}% of that",
            self.limit_tokens_per_s,
            Bytes(self.bytes_per_token),
            self.hit_rate * 100.0,
            self.share_of_limit * 100.0
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stages_of_a_step_add_up() {
        let (passes, needed, missed, swapped) = (10, 40, 10, 5);
        let (bytes, seconds, link_bytes_per_s) = (1000, 0.5, 4000.0);
        let stage = HostReads { passes, needed, missed, swapped, bytes, seconds, link_bytes_per_s };
        let report = HostReadsReport::new(&[stage, HostReads::default(), stage], [2, 4], 20.0);
        let report = report.unwrap();
        assert_eq!((report.bytes_per_token, report.hit_rate, report.swap_rate), (100, 0.75, 0.5));
        assert_eq!((report.bytes_per_s, report.share_of_limit), (2000.0, 0.25));
        assert!(HostReadsReport::new(&[HostReads::default()], [1, 1], 20.0).is_none());
    }
}
