//! The report as text.

use std::fmt;

use super::ServeReport;
use super::error::printable;
use super::report::Turns;
use super::statistics::Latency;
use crate::util::units::count;

/// Causes may differ only in a number, and the JSON has them all.
const LISTED_CAUSES: usize = 5;

impl fmt::Display for ServeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { url, load, seconds, all, first_turns, later_turns, .. } = self;
        writeln!(
            f,
            "{} at {url}: {}, {} of {}, seed {}\n",
            printable(&self.model),
            count(load.clients as usize, "client"),
            count(load.chats() as usize, "chat"),
            count(load.turns as usize, "turn"),
            load.seed.unwrap_or_default()
        )?;
        writeln!(
            f,
            "requests  {:10.2} requests/s  {} in {seconds:.2} s, and {} failed",
            self.requests_per_s, all.requests, self.failed
        )?;
        write!(
            f,
            "output    {:10.1} tokens/s    {} tokens",
            self.output_tokens_per_s, self.output_tokens
        )?;
        if self.short_answers > 0 {
            write!(f, "; {} ended before --new-tokens", count(self.short_answers, "answer"))?;
        }

        let mut groups = vec![("prompts", "first token", all)];
        if later_turns.requests > 0 {
            groups.push(("  first", "  first turns", first_turns));
            groups.push(("  later", "  later turns", later_turns));
        }
        for (name, _, turns) in &groups {
            write_prompts(f, name, turns)?;
        }
        if all.requests > 0 {
            write!(
                f,
                "\n\n{:16}{:>10}{:>10}{:>10}{:>10}",
                "ms", "mean", "median", "p99", "longest"
            )?;
        }
        let first_tokens = groups.iter().map(|&(_, name, turns)| (name, turns.first_token_ms));
        let others =
            [("between tokens", self.between_tokens_ms), ("whole request", self.request_ms)];
        for (name, latency) in first_tokens.chain(others) {
            if let Some(Latency { mean, median, p99, max }) = latency {
                write!(f, "\n{name:16}{mean:10.1}{median:10.1}{p99:10.1}{max:10.1}")?;
            }
        }

        if !self.failures.is_empty() {
            writeln!(f)?;
        }
        for failure in self.failures.iter().take(LISTED_CAUSES) {
            write!(f, "\n{} failed: {}", failure.count, failure.cause)?;
        }
        match self.failures.len().saturating_sub(LISTED_CAUSES) {
            0 => Ok(()),
            others => write!(f, "\n--json lists {}", count(others, "more cause")),
        }
    }
}

fn write_prompts(f: &mut fmt::Formatter<'_>, name: &str, turns: &Turns) -> fmt::Result {
    let Some(tokens) = turns.prompt_tokens.filter(|&tokens| tokens > 0) else { return Ok(()) };
    let mean = tokens as f64 / turns.requests as f64;
    write!(f, "\n{name:10}{mean:10.1} tokens each {tokens} tokens")?;
    turns.cached_tokens.map_or(Ok(()), |cached| {
        write!(f, ", {cached} of them cached ({:.0}%)", 100.0 * cached as f64 / tokens as f64)
    })
}
