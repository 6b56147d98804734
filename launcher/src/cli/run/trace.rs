//! `run --trace`. Ranks are timed from their start, which is before the input has been checked.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::args::Args;
use super::outputs::is_plain_file;
use crate::engine::{Engine, EngineDevices, TraceOption};
use crate::util::atomic_file::Replacement;

/// Holds the new trace beside an earlier one. Dropping it leaves the earlier one.
pub struct Trace(Option<(Replacement, PathBuf)>);

impl Trace {
    pub fn start_engine(args: &Args, devices: &EngineDevices) -> Result<(Engine, Self)> {
        let earlier = args.trace.trace.as_ref().and_then(|path| path.canonicalize().ok());
        let beside = |path: PathBuf| {
            let replacement = Replacement::beside(&path).with_context(|| cannot_write(&path))?;
            anyhow::Ok((replacement, path))
        };
        let replacement = earlier.filter(|path| is_plain_file(path)).map(beside).transpose()?;
        let option = match &replacement {
            Some((replacement, _)) => TraceOption { trace: Some(replacement.path().into()) },
            None => args.trace.clone(),
        };
        let engine = args.shared.start_engine(devices);
        engine.set_timeline_observer(option.start()?);
        Ok((engine, Self(replacement)))
    }

    /// Replaces the earlier trace, once the input has been accepted.
    pub fn keep(self) -> Result<()> {
        let Some((replacement, path)) = self.0 else { return Ok(()) };
        replacement.replace(&path).with_context(|| cannot_write(&path))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the trace {}", path.display())
}
