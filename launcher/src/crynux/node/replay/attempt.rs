//! Runs one kept task natively, and compares its result with the stock worker's.

use std::sync::Arc;

use super::kept::KeptTask;
use crate::crynux::delegate::Delegate;
use crate::crynux::node::devices::Devices;
use crate::crynux::node::examine::{Examiner, StockVersion};
use crate::crynux::node::native::{self, Answer, Context, Output};
use crate::crynux::node::placement::Placement;
use crate::crynux::task::TaskError;
use crate::crynux::verify::{Agreement, Score, Timing};
use crate::crynux::wire::TaskFrame;
use crate::util::cancel::spawn_unless;

/// The parts of the worker that a replay borrows.
pub struct IdleWorker<'a> {
    pub examiner: &'a Arc<Examiner>,
    pub devices: &'a mut Devices,
    pub placement: &'a mut Placement,
    pub delegate: &'a mut Delegate,
    pub stock: &'a StockVersion,
}

pub enum Verdict {
    /// With what it has really exercised, and both sides' times if they can be compared.
    Same(Agreement, Option<Timing>),
    Different(String),
    NoRoom,
}

/// An error says nothing about the results. One follows an interruption too.
pub fn replay(
    kept: &KeptTask,
    IdleWorker { examiner, devices, delegate, stock, .. }: &mut IdleWorker,
    may_unload_delegate: bool,
    interrupted: &dyn Fn() -> bool,
) -> Result<Verdict, TaskError> {
    let (examiner, machine, stock) = (examiner.clone(), devices.roomiest()?.clone(), stock.clone());
    let (evidence, file) = (&kept.evidence, kept.clone());
    // Opening a model and rendering a prompt cannot be interrupted, so they are left behind.
    let candidate = spawn_unless(interrupted, move || {
        let task = file.frame().and_then(|frame| TaskFrame::parse(&frame).ok());
        let task = task.ok_or_else(|| TaskError::execution("its file cannot be read"))?;
        examiner.examine(&task, &machine, Some(&stock))
    })??;
    match &candidate.comparable {
        Some((now, task))
            if *now == evidence.conditions && task.task == evidence.agreement.task => {}
        _ => return Err(TaskError::execution("its conditions or its prompt have changed since")),
    }

    let context =
        Context { devices, delegate: Some(delegate), may_unload_delegate, cancelled: interrupted };
    let Some(Answer { output, features, running, .. }) = native::run(&candidate, context)? else {
        return Ok(Verdict::NoRoom);
    };
    let score = match output {
        Output::Text(result, _) => Score::of_text(result.to_json().as_bytes()),
        Output::Images(images) => Score::of_pngs(images.pngs()).map_err(TaskError::execution)?,
    };
    if let Some(difference) = score.difference(&evidence.score) {
        return Ok(Verdict::Different(difference));
    }
    let features = features.after(evidence.agreement.tokens);
    let timing = evidence.was_loaded.then_some(Timing {
        stock_seconds: evidence.stock_time.as_secs_f64(),
        native_seconds: running.as_secs_f64(),
    });
    Ok(Verdict::Same(Agreement { features, ..evidence.agreement.clone() }, timing))
}
