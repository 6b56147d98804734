//! Sizes, counts and durations as text.

use std::fmt;
use std::time::Duration;

/// A size that prints in binary units, as `nvidia-smi` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0 {
            bytes @ 0..0x400 => format!("{bytes} B"),
            bytes @ 0x400..0x10_0000 => format!("{:.0} KiB", bytes as f64 / 1024.0),
            bytes @ 0x10_0000..0x4000_0000 => format!("{:.0} MiB", bytes as f64 / 1048576.0),
            bytes => format!("{:.1} GiB", bytes as f64 / 1073741824.0),
        })
    }
}

/// A number of parameters, as in `8.03 billion parameters`.
pub struct Parameters(pub u64);

impl fmt::Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 as f64 {
            number @ 1e9.. => write!(f, "{:.2} billion parameters", number / 1e9),
            number @ 1e6.. => write!(f, "{:.0} million parameters", number / 1e6),
            number => write!(f, "{number} parameters"),
        }
    }
}

/// Formats a count with its noun, as in `1 rank` or `3 ranks`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be a number of seconds from 0.1 to 86400")
}

pub fn parse_fraction(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or("it must be a number from 0 to 1")
}
