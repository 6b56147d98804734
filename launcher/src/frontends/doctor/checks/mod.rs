//! Turns facts into findings. Nothing here looks at the machine.

mod cards;
mod links;
mod ranks;
#[cfg(test)]
mod tests;

use serde::Serialize;

use super::facts::{Facts, Selection};

const INSTALL_DRIVER: &str = "install NVIDIA's driver 580 or later";
const DRIVER_HINT: &str = "see what `nvidia-smi` and `sudo dmesg` say";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// Tasks will not run.
    Error,
    /// Tasks will run, but slower or less reliably than this machine allows.
    Warning,
    Note,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub level: Level,
    /// A stable name, for scripts.
    pub check: &'static str,
    pub problem: String,
    pub fix: String,
}

/// Returns the findings, the most severe first.
pub fn check(facts: &Facts) -> Vec<Finding> {
    let mut findings = selection(facts);
    findings.extend(ranks::check(facts));
    findings.extend(links::check(facts));
    findings.extend(facts.cards.iter().flat_map(|card| cards::check(card, facts)));
    findings.sort_by_key(|finding| finding.level);
    findings
}

fn selection(facts: &Facts) -> Vec<Finding> {
    let mut findings = Vec::new();
    match &facts.selection {
        Selection::None(error) => {
            let fix = format!("check --device, --gpus and CUDA_VISIBLE_DEVICES, or {DRIVER_HINT}");
            findings.push(Level::Error.of_message("devices", error, &fix));
        }
        Selection::Cpu(Some(reason)) => {
            let fix = format!(
                "to use GPUs, {INSTALL_DRIVER}, leave CUDA_VISIBLE_DEVICES unset, and start a \
                 container with `--gpus all`"
            );
            findings.push(Level::Note.of("devices", reason, fix));
        }
        Selection::Cpu(None) | Selection::Cuda => {}
    }
    if let Some(architecture) = facts.old_architecture {
        let problem = format!("these GPUs are sm_{architecture}, so only reference numerics run");
        let fix = "invariant numerics and quantised models need an RTX 30-series card or newer";
        findings.push(Level::Note.of("devices", problem, fix));
    }
    if let Some(error) = &facts.nvml_error {
        let error = format!("the cards and their links were not examined, since {error}");
        findings.push(Level::Warning.of_message("devices", &error, DRIVER_HINT));
    }
    if let Some(driver) = facts.driver.as_ref().filter(|it| it.cards > facts.cards.len()) {
        let (selected, all) = (facts.cards.len(), driver.cards);
        let problem = format!("the selection has {selected} of {all} GPUs; no other was examined");
        let fix = "`crynux-launch gpus` says why, and --gpus chooses others";
        findings.push(Level::Note.of("devices", problem, fix));
    }
    findings
}

impl Level {
    fn of(
        self,
        check: &'static str,
        problem: impl Into<String>,
        fix: impl Into<String>,
    ) -> Finding {
        Finding { level: self, check, problem: problem.into(), fix: fix.into() }
    }

    /// The launcher's messages give their remedy after a semicolon, if they have one.
    fn of_message(self, check: &'static str, message: &str, otherwise: &str) -> Finding {
        let (problem, fix) = message.split_once("; ").unwrap_or((message, otherwise));
        self.of(check, problem, fix)
    }
}

fn join_with_and(items: &[String]) -> String {
    match items {
        [most @ .., last] if !most.is_empty() => format!("{} and {last}", most.join(", ")),
        _ => items.concat(),
    }
}
