//! Reports each step when the device has finished it, so that the compute thread never waits.
//!
//! The launcher sends nothing ahead of a step with drafts, so the card idles from its end until the
//! next command. To spare that time two wake-ups, the compute thread polls for both.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use crynux_protocol::diffusion::ImageOutput;
use crynux_protocol::job::Token;
use crynux_protocol::measure::{StepKind, Timeline};
use crynux_protocol::message::{Activity, Generation, Report};
use crynux_protocol::progress::ProgressRecord;
use crynux_protocol::step::{BeamHypothesis, BeamStep, TaskId, TaskOutput};
use tch::Tensor;

use crate::collective::AbortHandle;
use crate::control::{self, Outbox};
use crate::decoder::{RecordedLogits, SampledTokens};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::stopwatch::StepTimings;
use crate::sys::cuda::{Card, Event};
use crate::sys::host_memory::i64_values;

/// How long after an awaited step's report the compute thread still polls for a command.
const POLLING_TIME: Duration = Duration::from_millis(1);

pub enum StepOutput {
    Tokens(Vec<SampledTokens>),
    Image(TaskId, Option<ImageOutput>),
}

pub struct Reporter {
    device: Device,
    outbox: Outbox,
    progress: Arc<ProgressRecord>,
    queue: Sender<Queued>,
    /// Freeing pinned memory records an event on the stream, so it is left to the compute thread,
    /// which knows that it is not capturing.
    reported: Receiver<(StepOutput, Option<(StepKind, StepTimings)>)>,
    /// How many steps the reporter's thread has, all of which come before `awaited`.
    queued: usize,
    awaited: Option<Queued>,
}

struct Queued {
    generation: Generation,
    number: u64,
    output: StepOutput,
    timings: Option<(StepKind, StepTimings)>,
    event: Option<(Card, Event)>,
    last_collective: u64,
    abort_handle: Arc<AbortHandle>,
}

impl Reporter {
    pub fn start(device: Device, outbox: Outbox, progress: Arc<ProgressRecord>) -> Result<Self> {
        let (queue, queued) = mpsc::channel::<Queued>();
        let (returns, reported) = mpsc::channel();
        let (their_outbox, their_progress) = (outbox.clone(), progress.clone());
        let report_all = move || {
            for mut step in queued {
                step.report(&their_outbox, &their_progress);
                let _ = returns.send((step.output, step.timings));
            }
        };
        control::spawn("reporter", report_all).map_err(|error| Error::fault(error.to_string()))?;
        Ok(Self { device, outbox, progress, queue, reported, queued: 0, awaited: None })
    }

    /// `is_awaited` says that the launcher's next step is likely to depend on this one's report.
    pub fn when_finished(
        &mut self,
        generation: Generation,
        number: u64,
        output: StepOutput,
        is_awaited: bool,
        timings: Option<(StepKind, StepTimings)>,
        abort_handle: Arc<AbortHandle>,
    ) -> Result<()> {
        let last_collective = self.progress.entered();
        let mut step = Queued {
            generation,
            number,
            output,
            timings,
            event: None,
            last_collective,
            abort_handle,
        };
        let Device::Cuda { card, stream } = self.device else {
            step.report(&self.outbox, &self.progress);
            return Ok(());
        };
        self.queued -= self.reported.try_iter().count();
        step.event = Some((card, stream.event()?));
        match is_awaited {
            true => self.awaited = Some(step),
            false => self.hand_over(step),
        }
        Ok(())
    }

    /// Must be called after every command. If that was an awaited step, polls for the next one.
    pub fn poll<Command>(&mut self, commands: &Receiver<Command>) -> Option<Command> {
        let mut step = self.awaited.take()?;
        while self.queued > 0 || step.event.as_ref().is_some_and(|(_, event)| event.is_pending()) {
            if let Ok(command) = commands.try_recv() {
                self.hand_over(step);
                return Some(command);
            }
            std::thread::yield_now();
            self.queued -= self.reported.try_iter().count();
        }
        step.report(&self.outbox, &self.progress);
        drop(step);
        let reported = Instant::now();
        while reported.elapsed() < POLLING_TIME {
            if let Ok(command) = commands.try_recv() {
                return Some(command);
            }
            std::thread::yield_now();
        }
        None
    }

    fn hand_over(&mut self, step: Queued) {
        self.queued += 1;
        self.queue.send(step).expect("a panic of the reporter ends the rank");
    }
}

impl Queued {
    fn report(&mut self, outbox: &Outbox, progress: &ProgressRecord) {
        let Self { generation, number, .. } = *self;
        let finished = self.wait();
        // What an aborted collective leaves behind is not a result.
        if self.abort_handle.is_aborted() {
            return;
        }
        progress.finish(self.last_collective);
        if let (Ok(()), Some((kind, timings))) = (&finished, &self.timings) {
            let (kind, (span, exchanges)) = (*kind, timings.read());
            outbox.send(&Report::Timed(Timeline { generation, number, kind, span, exchanges }));
        }
        outbox.send(&match finished {
            Ok(()) => Report::Stepped { generation, number, sampled: self.output.read() },
            Err(Error(failure)) => {
                Report::Failed { during: Activity::Step { generation, number }, failure }
            }
        });
    }

    fn wait(&self) -> Result<()> {
        if let Some((card, event)) = &self.event {
            card.bind()?;
            event.wait()?;
        }
        self.abort_handle.check_results()
    }
}

impl StepOutput {
    fn read(&mut self) -> Vec<TaskOutput> {
        match self {
            Self::Tokens(sampled) => sampled.iter().map(read).collect(),
            Self::Image(_, None) => Vec::new(),
            Self::Image(task, image) => {
                vec![TaskOutput { task: *task, image: image.take(), ..TaskOutput::default() }]
            }
        }
    }
}

fn read(sampled: &SampledTokens) -> TaskOutput {
    let tokens = i64_values(&sampled.tokens).map(|token| Token::try_from(token).ok());
    let beams = sampled.beams.as_ref().map(read_beams);
    let RecordedLogits { digest, logits, distributions } = &sampled.recorded;
    let tokens: Option<Vec<Token>> = tokens.collect();
    let rows = distributions.iter().zip(tokens.iter().flatten());
    let logprobs = rows.map(|(distribution, &token)| distribution.logprobs(token)).collect();
    TaskOutput {
        task: sampled.task,
        tokens,
        beams,
        digest: *digest,
        logits: logits.clone(),
        logprobs,
        image: None,
    }
}

fn read_beams(record: &Tensor) -> BeamStep {
    let record: Vec<u32> = i64_values(record).map(|number| number as u32).collect();
    let (rows, _) = record.as_chunks::<5>();
    let is_over = rows.iter().all(|&[_, is_over, ..]| is_over != 0);
    let answers =
        rows.iter().map(|&[.., length, parent, token]| BeamHypothesis { length, parent, token });
    BeamStep {
        parents: rows.iter().map(|&[parent, ..]| parent).collect(),
        answers: is_over.then(|| answers.collect()),
    }
}
