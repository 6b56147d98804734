//! Shows a download's or a check's progress on stderr: a bar on a terminal, else periodic log
//! lines.

use std::io::{IsTerminal, stderr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::util::units::Bytes;

/// Smaller totals finish too quickly to be worth showing.
const QUIET_BELOW: u64 = 16 << 20;
const LINE_INTERVAL: Duration = Duration::from_secs(5);
const BAR: &str = "{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left";

#[derive(Clone, Copy)]
pub(super) enum Activity {
    Download,
    Check,
}

pub(super) struct Progress {
    /// The verb in log lines, such as "downloaded".
    done: &'static str,
    bar: ProgressBar,
    total: u64,
    /// When the last line was logged, if there is no bar.
    last_line: Option<Mutex<Instant>>,
}

/// One file's part of the total.
pub(super) struct FileProgress<'a> {
    progress: &'a Progress,
    counted: u64,
}

impl Progress {
    pub fn new(activity: Activity, model: &str, total: u64) -> Progress {
        let (doing, done) = match activity {
            Activity::Download => ("downloading", "downloaded"),
            Activity::Check => ("checking the cached", "checked"),
        };
        let mut progress = Progress { done, bar: ProgressBar::hidden(), total, last_line: None };
        if total < QUIET_BELOW {
            return progress;
        }
        tracing::info!("{doing} {model} ({})", Bytes(total));
        if stderr().is_terminal() {
            let style = ProgressStyle::with_template(BAR).expect("the template is valid");
            progress.bar =
                ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear);
        } else {
            progress.last_line = Some(Mutex::new(Instant::now()));
        }
        progress
    }

    pub fn for_file(&self) -> FileProgress<'_> {
        FileProgress { progress: self, counted: 0 }
    }
}

impl FileProgress<'_> {
    pub fn set(&mut self, bytes: u64) {
        let Progress { done, bar, total, last_line } = self.progress;
        match bytes.checked_sub(self.counted) {
            Some(gain) => bar.inc(gain),
            None => bar.dec(self.counted - bytes),
        }
        self.counted = bytes;
        if let Some(Ok(mut last_line)) = last_line.as_ref().map(Mutex::try_lock)
            && last_line.elapsed() >= LINE_INTERVAL
        {
            *last_line = Instant::now();
            tracing::info!("{done} {} of {}", Bytes(bar.position()), Bytes(*total));
        }
    }
}
