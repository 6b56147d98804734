//! What `doctor` prints.

use std::fmt::{self, Formatter};

use serde::Serialize;

use super::checks::{Finding, Level, check};
use super::facts::{Facts, KernelOutcome, Pair, PeerCopy};
use crate::devices::{CardDetails, Slowdown};
use crate::engine::TransportReport;
use crate::util::table::{Rows, aligned, or_unknown, with_header};
use crate::util::units::{Bytes, count};

#[derive(Serialize)]
pub struct Report {
    version: u32,
    /// Whether tasks can run.
    pub ok: bool,
    #[serde(flatten)]
    facts: Facts,
    findings: Vec<Finding>,
}

impl Report {
    pub(super) fn new(facts: Facts) -> Self {
        let findings = check(&facts);
        let ok = findings.iter().all(|finding| finding.level != Level::Error);
        Self { version: 1, ok, facts, findings }
    }

    fn summary(&self) -> String {
        let number = |level| self.findings.iter().filter(|it| it.level == level).count();
        match (number(Level::Error), number(Level::Warning)) {
            (0, 0) => "Tasks can run.".into(),
            (0, warnings) => format!("Tasks can run, with {}.", count(warnings, "warning")),
            (errors, _) => format!("Tasks cannot run: {}.", count(errors, "error")),
        }
    }
}

/// The text has no final newline.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let facts = &self.facts;
        let mut table = |rows| writeln!(f, "{}\n", aligned(rows));
        table(software(facts))?;
        table(ranks(facts))?;
        if !facts.cards.is_empty() {
            table(cards(facts))?;
        }
        if !facts.pairs.is_empty() {
            table(matrix(facts, "Path", |pair| or_unknown(pair.link.path())))?;
            table(matrix(facts, "Peer access: advertised, copy", peer_access))?;
        }
        if !facts.transports.is_empty() {
            let rows = facts.transports.iter().map(TransportReport::cells);
            table(with_header(&TransportReport::TITLES, rows))?;
        }
        for Finding { level, problem, fix, .. } in &self.findings {
            writeln!(f, "{:7}  {problem}\n{:7}  Fix: {fix}\n", format!("{level:?}"), "")?;
        }
        f.write_str(&self.summary())
    }
}

fn software(facts: &Facts) -> Rows {
    let mut rows = Vec::new();
    if let Some(driver) = &facts.driver {
        let cuda = or_unknown(driver.cuda.map(|(major, minor)| format!("{major}.{minor}")));
        let version = format!("{} (CUDA {cuda})", or_unknown(driver.version.as_ref()));
        rows.push(vec!["NVIDIA driver".into(), version, or_unknown(driver.path.as_ref())]);
    }
    for library in facts.libraries.iter().cloned() {
        rows.push(vec![library.name, library.version, library.path]);
    }
    rows.push(vec!["Rank program".into(), String::new(), facts.rank_program.clone()]);
    let free = facts.shm_free_bytes.map(|bytes| format!("{} free", Bytes(bytes)));
    rows.push(vec!["Shared memory".into(), or_unknown(free), "/dev/shm".into()]);
    rows
}

fn ranks(facts: &Facts) -> Rows {
    let rows = facts.ranks.iter().map(|probe| {
        let kernel = match probe.kernel {
            KernelOutcome::Ran => "ran",
            KernelOutcome::NotStarted(_) => "not started",
            KernelOutcome::Died(_) => "died",
            KernelOutcome::OutOfMemory(_) => "out of memory",
            KernelOutcome::Failed(_) => "failed",
            KernelOutcome::Hung(_) => "hung",
        };
        let pinned = probe.pinned_to.as_ref().map_or("no".into(), |it| format!("to CPUs {it}"));
        vec![facts.device_label(probe), kernel.into(), pinned]
    });
    with_header(&["Rank on", "Kernel", "Pinned"], rows)
}

fn cards(facts: &Facts) -> Rows {
    let rows = facts.cards.iter().map(|card| {
        vec![
            card.index.to_string(),
            card.name.clone(),
            card.free_mib.to_string(),
            or_unknown(card.pcie),
            or_unknown(card.pcie_max),
            or_unknown(card.numa.as_ref().and_then(|node| node.id)),
            or_unknown(card.celsius),
            or_unknown(card.power_limit_w),
            or_unknown(throttling(card)),
        ]
    });
    let titles =
        ["GPU", "Name", "Free MiB", "PCIe now", "At most", "NUMA", "°C", "Limit W", "Throttling"];
    with_header(&titles, rows)
}

fn throttling(card: &CardDetails) -> Option<String> {
    let slowdowns = card.slowdowns.as_ref()?;
    let is_idle = slowdowns.contains(&Slowdown::Idle);
    let words = slowdowns.iter().filter_map(|slowdown| match slowdown {
        Slowdown::Heat => Some("heat"),
        Slowdown::PowerBrake => Some("power brake"),
        Slowdown::Hardware => Some("hardware"),
        Slowdown::PowerLimit if !is_idle => Some("power limit"),
        Slowdown::ClockSetting if !is_idle => Some("set clocks"),
        _ => None,
    });
    Some(match words.collect::<Vec<_>>().join(", ") {
        words if !words.is_empty() => words,
        _ if is_idle => "none (idle)".into(),
        _ => "none".into(),
    })
}

fn matrix(facts: &Facts, title: &str, cell: fn(&Pair) -> String) -> Rows {
    let indices = || facts.cards.iter().map(|card| card.index);
    let between = |a, b| {
        let pair = facts.pairs.iter().find(|pair| [[a, b], [b, a]].contains(&pair.link.gpus));
        pair.map_or("-".into(), cell)
    };
    let name = |index| format!("GPU {index}");
    let head = [title.to_owned()].into_iter().chain(indices().map(name)).collect();
    let row = |a| [name(a)].into_iter().chain(indices().map(|b| between(a, b))).collect();
    [head].into_iter().chain(indices().map(row)).collect()
}

fn peer_access(pair: &Pair) -> String {
    let advertised = or_unknown(pair.link.advertised.map(|is| if is { "yes" } else { "no" }));
    let copy = match pair.copy {
        PeerCopy::Intact => "intact",
        PeerCopy::Unavailable => "unavailable",
        PeerCopy::Corrupt(_) => "corrupt",
        PeerCopy::Failed(_) => "failed",
        PeerCopy::Hung(_) => "hung",
        PeerCopy::Untested => "untested",
    };
    format!("{advertised}, {copy}")
}
