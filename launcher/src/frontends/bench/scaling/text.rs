//! The report's text, which the terminal and the HTML page share.

use std::fmt;

use super::report::{Point, Recommendation, ScalingReport, Skipped, Straggler};
use crate::frontends::bench::Workload;
use crate::util::units::count;

impl ScalingReport {
    pub(super) fn conditions(&self) -> String {
        let Self { model, device, dtype, numerics, .. } = self;
        let Workload { prompt_tokens, new_tokens, .. } = self.workload;
        format!(
            "{model} on {device}: {dtype}, {numerics} numerics, tasks of {prompt_tokens} + \
             {new_tokens} tokens"
        )
    }

    /// Stragglers, poor efficiencies and what could not be measured.
    pub(super) fn findings(&self) -> Vec<String> {
        let mut findings = Vec::new();
        for point in &self.points {
            let name = point.name();
            findings
                .extend(point.straggler.as_ref().map(|Straggler { rank, device, slowdown }| {
                format!(
                    "{name}: rank {rank} ({device}) is a straggler, {slowdown:.1} times as slow as \
                     the others; `doctor` shows throttling and narrow links"
                )
            }));
            findings.extend(point.phases().into_iter().filter_map(|(phase, stats)| {
                let (cause, percent) = (stats.likely_cause.as_ref()?, percent(stats.efficiency));
                Some(format!("{name}: {phase} is at {percent}; {cause}"))
            }));
        }
        findings.extend(self.skipped.iter().map(|Skipped { mode, ranks, reason }| {
            format!("{}, {mode}: not measured; {reason}", count(*ranks, "rank"))
        }));
        findings
    }

    pub(super) fn advice(&self) -> [String; 2] {
        let first = &self.points[0];
        let advise = |aim, Recommendation { options, speed_up, mode, ranks }: &Recommendation| {
            let gain = match (*mode, *ranks) == (first.mode, first.ranks) {
                true if self.points.len() == 1 => "nothing else was measured".into(),
                true => "nothing else was clearly faster".into(),
                false => format!("{speed_up:.1} times as fast as {}", count(first.ranks, "rank")),
            };
            let options =
                if options.is_empty() { String::new() } else { format!(" with {options}") };
            format!("For {aim}, use {}{options} ({gain}).", count(*ranks, "rank"))
        };
        [
            advise("one task at a time", &self.recommended.for_one_task),
            advise("many tasks", &self.recommended.for_many_tasks),
        ]
    }
}

impl Point {
    pub(super) fn name(&self) -> String {
        match self.ranks {
            1 => "1 rank".into(),
            ranks => format!("{ranks} ranks, {}", self.mode),
        }
    }
}

/// Rounded down, so that nothing under 80% reads as 80%.
pub(super) fn percent(share: f64) -> String {
    format!("{}%", (share * 100.0).floor())
}

impl fmt::Display for ScalingReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", self.conditions())?;
        writeln!(f, "{:26}tasks  prefill tokens/s  efficiency  decode tokens/s  efficiency", "")?;
        for point @ Point { tasks, prefill, decode, .. } in &self.points {
            let (name, [first, second]) =
                (point.name(), [prefill, decode].map(|it| percent(it.efficiency)));
            let (prefill, decode) = (prefill.tokens_per_s, decode.tokens_per_s);
            writeln!(f, "{name:26}{tasks:5}{prefill:18.1}{first:>12}{decode:17.1}{second:>12}")?;
        }
        writeln!(f, "\nPercent of each rank's time: compute / communication / waiting")?;
        writeln!(f, "{:26} rank          prefill           decode", "")?;
        for point in &self.points {
            for rank in 0..point.ranks {
                let name = if rank == 0 { point.name() } else { String::new() };
                let [prefill, decode] = point.phases().map(|(_, stats)| {
                    stats.ranks[rank].shares().map(|it| format!("{:3.0}", it * 100.0)).join(" /")
                });
                writeln!(f, "{name:26}{rank:5}{prefill:>17}{decode:>17}")?;
            }
        }
        let findings = self.findings();
        if !findings.is_empty() {
            writeln!(f, "\n{}", findings.join("\n"))?;
        }
        write!(f, "\n{}", self.advice().join("\n"))
    }
}
