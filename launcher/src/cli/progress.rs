//! An image task's progress on stderr: a bar on a terminal, a line now and then in a log.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::engine::EngineError;
use crate::imagegen::{GeneratedImages, RunningImageTask};

const LINE_INTERVAL: Duration = Duration::from_secs(5);
const BAR: &str = "{wide_bar} step {pos}/{len}  {eta} left";

/// Blocks until the task ends.
pub fn wait(running: RunningImageTask) -> Result<GeneratedImages, EngineError> {
    let total = running.total_steps;
    let style = ProgressStyle::with_template(BAR).expect("the template is valid");
    let bar = ProgressBar::new(total as u64).with_style(style);
    let mut last_line = Instant::now();
    let generated = running.finish(|done| {
        let is_first = bar.position() == 0;
        bar.set_position(done as u64);
        if is_first {
            // Loading the model says nothing of the steps' speed.
            bar.reset_eta();
        }
        if bar.is_hidden() && last_line.elapsed() >= LINE_INTERVAL {
            last_line = Instant::now();
            tracing::info!("step {done} of {total}");
        }
    });
    bar.finish_and_clear();
    for index in generated.iter().flat_map(GeneratedImages::flagged) {
        tracing::warn!("the safety checker has turned image {index} black");
    }
    generated
}
