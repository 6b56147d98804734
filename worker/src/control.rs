//! The control thread: it stays responsive whatever the compute thread is doing.

use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use crynux_protocol::message::{
    BUILD_VARIABLE, Command, PROGRESS_VARIABLE, Report, SOCKET_VARIABLE,
};
use crynux_protocol::progress::{HEARTBEAT, ProgressRecord};
use crynux_protocol::{codec, frames};
use ipc_channel::ipc::{self, IpcBytesReceiver, IpcBytesSender, IpcSender};

use crate::collective::AbortHandle;
use crate::executor::{self, QueuedCommand};
use crate::sys::os;

type Fatal = Box<dyn std::error::Error>;

/// The channel to the launcher, which any thread may use.
#[derive(Clone)]
pub struct Outbox(Arc<Mutex<IpcBytesSender>>);

impl Outbox {
    pub fn send(&self, report: &Report) {
        let frame = codec::encode(report).expect("a report is far below the frame limit");
        if self.0.lock().unwrap_or_else(PoisonError::into_inner).send(&frame).is_err() {
            os::exit_now(0);
        }
    }
}

/// Runs a rank process until the launcher's channel closes.
pub fn run(build: &str) -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|argument| argument == "--version") {
        println!("crynux-rank {} (build {build})", env!("CARGO_PKG_VERSION"));
        return ExitCode::SUCCESS;
    }
    if std::env::args_os().nth(1).is_some_and(|argument| argument == crate::peer_copy::ARGUMENT) {
        crate::peer_copy::run();
    }
    let Ok(socket) = std::env::var(SOCKET_VARIABLE) else {
        eprintln!("crynux-rank is started by crynux-launch, and does nothing by itself");
        return ExitCode::FAILURE;
    };
    // The launcher reads the level at the start of each line, and adds the time and the rank.
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(tracing::Level::DEBUG)
        .with_ansi(false)
        .with_target(false)
        .without_time()
        .init();
    // A rank that has lost one of its threads would only look hung.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{}", panic.to_string().replace('\n', " "));
        os::exit_now(101);
    }));
    exit(serve(socket, build))
}

fn exit(outcome: Result<(), Fatal>) -> ! {
    if let Err(error) = outcome {
        tracing::error!("{error}");
        os::exit_now(1);
    }
    os::exit_now(0)
}

fn serve(socket: String, build: &str) -> Result<(), Fatal> {
    let theirs = std::env::var(BUILD_VARIABLE).unwrap_or_else(|_| "unknown".into());
    if theirs != build {
        let program = std::env::current_exe()?;
        return Err(format!(
            "{} is of build {build}, but the launcher of build {theirs}; build both again, or \
             remove it and run `crynux-launch setup`",
            program.display()
        )
        .into());
    }
    let record = os::inherited_file(std::env::var(PROGRESS_VARIABLE)?.parse()?)?;
    let progress = Arc::new(ProgressRecord::map(&record)?);
    let heartbeat = progress.clone();
    spawn("heartbeat", move || {
        loop {
            heartbeat.beat();
            std::thread::sleep(HEARTBEAT);
        }
    })?;

    let (commands, outbox) = connect(socket)?;
    let (queue, queued) = mpsc::channel();
    spawn("control", move || exit(forward_commands(&commands, &queue)))?;
    // The executor runs on the main thread, since glibc can release all free memory only from that
    // thread's heap.
    executor::run(&queued, outbox, progress);
    Ok(())
}

fn forward_commands(
    commands: &IpcBytesReceiver,
    queue: &mpsc::Sender<QueuedCommand>,
) -> Result<(), Fatal> {
    let mut abort_handle = Arc::<AbortHandle>::default();
    while let Some(command) = frames::receive(|| commands.recv().ok())? {
        let current = abort_handle.clone();
        if matches!(command, Command::Leave { .. }) {
            std::mem::take(&mut abort_handle).abort();
        }
        queue.send((command, current)).map_err(|_| "the compute thread has ended")?;
    }
    Ok(())
}

/// Hands the launcher its ends of two byte channels.
fn connect(socket: String) -> Result<(IpcBytesReceiver, Outbox), Fatal> {
    let (their_commands, commands) = ipc::bytes_channel()?;
    let (reports, their_reports) = ipc::bytes_channel()?;
    IpcSender::connect(socket)?.send((their_commands, their_reports))?;
    Ok((commands, Outbox(Arc::new(Mutex::new(reports)))))
}

pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    // libtorch's kernels expect the stack of a main thread.
    std::thread::Builder::new().name(name.into()).stack_size(8 << 20).spawn(body).map(drop)
}
