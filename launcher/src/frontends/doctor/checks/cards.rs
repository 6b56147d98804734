//! Checks one card for throttling, a slow PCIe link and a NUMA node without usable CPUs.

use super::{Facts, Finding, Level};
use crate::devices::{CardDetails, Slowdown};

/// Below this load a card may have lowered its PCIe generation to save power.
const BUSY_PERCENT: u32 = 50;
/// Chipset slots and risers have this many lanes, or fewer.
const NARROW_LANES: u32 = 4;

pub fn check(card: &CardDetails, facts: &Facts) -> impl Iterator<Item = Finding> {
    let checks = [
        hardware_throttling(card),
        power_limit(card),
        clock_setting(card),
        lanes(card, facts),
        generation(card, facts),
        numa_affinity(card, facts),
    ];
    checks.into_iter().flatten()
}

fn has(card: &CardDetails, slowdown: Slowdown) -> bool {
    card.slowdowns.iter().flatten().any(|&it| it == slowdown)
}

/// A limit costs an idle card nothing.
fn is_throttled_by(card: &CardDetails, limit: Slowdown) -> bool {
    has(card, limit) && !has(card, Slowdown::Idle)
}

fn hardware_throttling(card: &CardDetails) -> Option<Finding> {
    let (cause, fix) = if has(card, Slowdown::Heat) {
        ("heat", "clean its fans and give it more air, or lower its limit with `nvidia-smi -pl`")
    } else if has(card, Slowdown::PowerBrake) {
        ("the power supply's brake", "check its power cables and the supply's rating")
    } else if has(card, Slowdown::Hardware) {
        ("its hardware protection", "check its cooling, its power cables and the supply's rating")
    } else {
        return None;
    };
    let heat = card.celsius.map(|celsius| format!(", at {celsius} °C")).unwrap_or_default();
    let problem = format!("GPU {} is throttled by {cause}{heat}", card.index);
    Some(Level::Warning.of("throttling", problem, fix))
}

fn power_limit(card: &CardDetails) -> Option<Finding> {
    let (index, is_throttled) = (card.index, is_throttled_by(card, Slowdown::PowerLimit));
    match (card.power_limit_w, card.default_power_limit_w) {
        (Some(limit), Some(default)) if limit < default => {
            let (level, verb) = if is_throttled {
                (Level::Warning, "is throttled by")
            } else {
                (Level::Note, "has")
            };
            let problem =
                format!("GPU {index} {verb} a power limit of {limit} W, below its {default} W");
            let fix =
                format!("unless that is meant, run `sudo nvidia-smi -i {index} -pl {default}`");
            Some(level.of("throttling", problem, fix))
        }
        (limit, _) if is_throttled => {
            let watts = limit.map(|limit| format!(" of {limit} W")).unwrap_or_default();
            let problem =
                format!("GPU {index} is at its power limit{watts}, as is usual under load");
            let fix = "`nvidia-smi -q -d POWER` shows whether `nvidia-smi -pl` can raise it";
            Some(Level::Note.of("throttling", problem, fix))
        }
        _ => None,
    }
}

fn clock_setting(card: &CardDetails) -> Option<Finding> {
    let index = card.index;
    is_throttled_by(card, Slowdown::ClockSetting).then(|| {
        let problem = format!("GPU {index} has its clocks locked");
        let fix = format!("unless that is meant, run `sudo nvidia-smi -i {index} -rgc` and `-rac`");
        Level::Note.of("throttling", problem, fix)
    })
}

/// PCIe carries only the weights, unless the card has a peer that no NVLink reaches.
fn slow_link(card: &CardDetails, facts: &Facts, what: String, fix: &str) -> Finding {
    let mut links = facts.pairs.iter().map(|pair| &pair.link);
    let (level, slowed) = if links.any(|it| it.nvlinks == 0 && it.gpus.contains(&card.index)) {
        (Level::Warning, "tensor parallel and loading")
    } else {
        (Level::Note, "loading")
    };
    level.of("pcie", format!("GPU {} {what}, which slows {slowed}", card.index), fix)
}

fn lanes(card: &CardDetails, facts: &Facts) -> Option<Finding> {
    let width = card.pcie?.width;
    let what = match card.pcie_max {
        Some(most) if width < most.width => format!("has {width} of {} PCIe lanes", most.width),
        _ if width <= NARROW_LANES => format!("has a PCIe link of only x{width}"),
        _ => return None,
    };
    let fix = "reseat it without a riser, or move it to a slot with more lanes; the board's manual \
               says which slots share theirs";
    Some(slow_link(card, facts, what, fix))
}

fn generation(card: &CardDetails, facts: &Facts) -> Option<Finding> {
    let (now, most) = (card.pcie?.generation, card.pcie_max?.generation);
    let is_busy = card.load_percent? >= BUSY_PERCENT && !has(card, Slowdown::Idle);
    (is_busy && now < most).then(|| {
        let what = format!("stays at PCIe generation {now} of {most} under load");
        let fix = "check the slot's link speed in the firmware, and reseat it without a riser";
        slow_link(card, facts, what, fix)
    })
}

fn numa_affinity(card: &CardDetails, facts: &Facts) -> Option<Finding> {
    let (near, allowed) = (&card.numa.as_ref()?.cpus, facts.allowed_cpus.as_ref()?);
    near.0.is_disjoint(&allowed.0).then(|| {
        let problem = format!(
            "GPU {} is near CPUs {near}, but the launcher may use only {allowed}, so its rank is \
             not pinned",
            card.index
        );
        let fix = "allow some of those CPUs, with `taskset`, Docker's --cpuset-cpus or the job's \
                   allocation";
        Level::Warning.of("numa", problem, fix)
    })
}
