//! Writes each rank's timeline as a file that Perfetto opens: Chrome's trace events, in JSON.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;
use std::time::{SystemTime, UNIX_EPOCH};

use crynux_protocol::measure::{TimeSpan, Timeline};
use serde_json::json;

use super::TimelineObserver;
use crate::util::units::Bytes;

/// About the most that Perfetto can hold in a browser.
const MAX_BYTES: Bytes = Bytes(512 << 20);
/// Steps that may wait for a slow disk. Further ones are left out, so the engine never waits.
const QUEUE_LENGTH: usize = 4096;
const HEAD: &str = r#"{"version":1,"displayTimeUnit":"ms","traceEvents":["#;
/// Written after each step and overwritten by the next, so that the file is always valid JSON.
const TAIL: &str = "\n]}\n";

#[derive(clap::Args, Clone, Debug, Default)]
pub struct TraceOption {
    /// Write each rank's steps and exchanges as a timeline for ui.perfetto.dev; up to 512 MiB
    #[arg(long, env = "CRYNUX_LAUNCH_TRACE", value_name = "FILE")]
    pub trace: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write the trace {}: {cause}", path.display())]
pub struct TraceError {
    path: PathBuf,
    cause: io::Error,
}

impl TraceOption {
    /// Creates the file. Dropping the observer waits until every queued step is written.
    pub fn start(&self) -> Result<Option<TimelineObserver>, TraceError> {
        let Some(path) = self.trace.clone() else { return Ok(None) };
        let file = create(&path).map_err(|cause| TraceError { path: path.clone(), cause })?;
        let (queue, steps) = mpsc::sync_channel(QUEUE_LENGTH);
        let writer = std::thread::spawn(move || {
            if let Err(cause) = write_all(&file, &steps) {
                tracing::warn!("{}", TraceError { path, cause });
            }
        });
        let mut trace_writer =
            TraceWriter { queue: Some(queue), writer: Some(writer), has_warned: false };
        Ok(Some(Box::new(move |slot, timeline| trace_writer.record(slot, timeline))))
    }
}

fn create(path: &Path) -> io::Result<File> {
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it must be a plain file"));
    }
    let file = File::create(path)?;
    file.write_all_at([HEAD, TAIL].concat().as_bytes(), 0).map(|()| file)
}

struct TraceWriter {
    queue: Option<SyncSender<(usize, Timeline)>>,
    writer: Option<JoinHandle<()>>,
    has_warned: bool,
}

impl TraceWriter {
    fn record(&mut self, slot: usize, timeline: Timeline) {
        let sent = self.queue.as_ref().map(|queue| queue.try_send((slot, timeline)));
        if matches!(sent, Some(Err(mpsc::TrySendError::Full(_))))
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!("the trace's disk cannot keep up, so some steps are left out");
        }
    }
}

impl Drop for TraceWriter {
    fn drop(&mut self) {
        self.queue = None;
        let _ = self.writer.take().map(JoinHandle::join);
    }
}

fn write_all(file: &File, steps: &Receiver<(usize, Timeline)>) -> io::Result<()> {
    let epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
    let (mut length, mut named_slots) = (HEAD.len() as u64, BTreeSet::new());
    for (slot, timeline) in steps {
        let mut text = String::from(if named_slots.is_empty() { "\n" } else { ",\n" });
        // Perfetto keeps process 0 for the kernel.
        let track = slot + 1;
        if named_slots.insert(slot) {
            let name = json!({"name": format!("rank {slot}")});
            let event = json!({"ph": "M", "name": "process_name", "pid": track, "args": name});
            let _ = writeln!(text, "{event},");
        }
        text += &events(track, &timeline, epoch);
        let written = match length + text.len() as u64 > MAX_BYTES.0 {
            true => Err(io::Error::other(format!("it has reached {MAX_BYTES}, and ends here"))),
            false => file.write_all_at((text.clone() + TAIL).as_bytes(), length),
        };
        if written.is_err() {
            let _ = file.set_len(length).and_then(|()| file.write_all_at(TAIL.as_bytes(), length));
            return written;
        }
        length += text.len() as u64;
    }
    Ok(())
}

fn events(track: usize, step: &Timeline, epoch: u64) -> String {
    let event = |category: &str, name: &str, span: TimeSpan, details: std::fmt::Arguments| {
        let microseconds = |time: u64| format!("{}.{:03}", time / 1000, time % 1000);
        let (start, end) = (span.start.saturating_sub(epoch), span.end.saturating_sub(epoch));
        let (start, length) = (microseconds(start), microseconds(end.saturating_sub(start)));
        format!(
            r#"{{"ph":"X","cat":"{category}","name":"{name}","pid":{track},"tid":{track},"ts":{start},"dur":{length},"args":{{{details}}}}}"#
        )
    };
    let Timeline { generation, number, .. } = step;
    let details = format_args!(r#""generation":{generation},"step":{number}"#);
    let mut all = vec![event("step", step.kind.name(), step.span, details)];
    for exchange in &step.exchanges {
        let details = format_args!(r#""bytes":{}"#, exchange.bytes);
        all.push(event("exchange", exchange.kind.name(), exchange.span, details));
    }
    all.join(",\n")
}
