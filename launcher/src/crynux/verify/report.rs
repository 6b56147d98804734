//! What a comparison found, as JSON and as a table.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;

use super::{Conditions, Features, Score};

const EXCERPT_BYTES: usize = 48;

#[derive(Serialize)]
pub struct Report {
    pub passed: bool,
    pub(super) records: PathBuf,
    /// One for each dtype among the tasks, or for each set of a pipeline's weights.
    pub(super) comparisons: Vec<GroupReport>,
}

#[derive(Serialize)]
pub(super) struct GroupReport {
    pub conditions: Conditions,
    pub tasks: Vec<CaseReport>,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Serialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
pub(super) enum Outcome {
    Passed { covered: Features },
    Failed { withdrawn: bool },
    NothingCompared,
}

#[derive(Serialize)]
pub(super) struct CaseReport {
    pub name: String,
    pub verdict: Verdict,
    pub features: Features,
    pub ours: Option<Output>,
    pub stock: Option<Output>,
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Verdict {
    Same,
    Different,
    /// One side had no result.
    Failed,
    /// `node` would leave it to the stock worker, so it was not run.
    Skipped,
}

#[derive(Serialize)]
pub(super) struct Output {
    #[serde(flatten)]
    score: Score,
    /// An LLM task's `0.json`.
    #[serde(skip)]
    text: Vec<u8>,
    pub seconds: f64,
}

impl Output {
    pub fn new(text: Vec<u8>, time: Duration) -> Self {
        Self { score: Score::of_text(&text), text, seconds: time.as_secs_f64() }
    }

    pub fn of_images(score: Score, time: Duration) -> Self {
        Self { score, text: Vec::new(), seconds: time.as_secs_f64() }
    }

    pub fn is_blank(&self) -> bool {
        self.score.is_blank()
    }

    /// How this differs from the stock worker's, if it does.
    pub fn difference(&self, stock: &Self) -> Option<String> {
        first_difference(&self.text, &stock.text).or_else(|| self.score.difference(&stock.score))
    }
}

fn first_difference(ours: &[u8], stock: &[u8]) -> Option<String> {
    let at = ours.iter().zip(stock).take_while(|(a, b)| a == b).count();
    let excerpt = |bytes: &[u8]| {
        let shown = &bytes[at..bytes.len().min(at + EXCERPT_BYTES)];
        String::from_utf8_lossy(shown).replace(char::is_control, "\u{fffd}")
    };
    (ours != stock)
        .then(|| format!("from byte {at}, ours `{}`, stock `{}`", excerpt(ours), excerpt(stock)))
}

impl Report {
    /// Why it did not pass.
    pub fn failure(&self) -> String {
        let rows = self.comparisons.iter().flat_map(|section| &section.tasks);
        let compared = rows.filter(|row| row.verdict != Verdict::Skipped);
        match compared.clone().filter(|row| row.verdict != Verdict::Same).count() {
            0 => "none of these tasks can run natively, so nothing was compared".into(),
            bad => {
                format!("{bad} of {} tasks did not get the stock worker's bytes", compared.count())
            }
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.comparisons.iter().try_for_each(|section| writeln!(f, "{section}"))?;
        write!(f, "Records: {}", self.records.display())
    }
}

impl fmt::Display for GroupReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, value) in self.conditions.list() {
            writeln!(f, "{name:<18}{value}")?;
        }
        let width = self.tasks.iter().map(|row| row.name.chars().count()).fold(4, usize::max);
        writeln!(f, "\n{:<width$}  {:<22}  {:<22}  verdict", "task", "ours", "stock")?;
        let cell = |output: &Option<Output>| match output {
            Some(Output { score, seconds, .. }) => format!("{score:.12} {seconds:>7.2} s"),
            None => "-".into(),
        };
        for CaseReport { name, verdict, ours, stock, detail, .. } in &self.tasks {
            let verdict = match verdict {
                Verdict::Same => "same",
                Verdict::Different => "DIFFERENT",
                Verdict::Failed => "FAILED",
                Verdict::Skipped => "skipped",
            };
            let detail = detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
            writeln!(
                f,
                "{name:<width$}  {:<22}  {:<22}  {verdict}{detail}",
                cell(ours),
                cell(stock)
            )?;
        }
        writeln!(f, "Each side's first time includes loading the model.\n")?;
        match &self.outcome {
            Outcome::Passed { covered } => writeln!(f, "Passed. node may now run: {covered}."),
            Outcome::Failed { withdrawn: true } => {
                writeln!(f, "Failed. The earlier pass is withdrawn.")
            }
            Outcome::Failed { withdrawn: false } => writeln!(f, "Failed. No pass is recorded."),
            Outcome::NothingCompared => writeln!(f, "Nothing was compared, or recorded."),
        }
    }
}
