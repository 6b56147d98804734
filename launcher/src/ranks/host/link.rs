//! The channels to one rank. Each direction has a thread, so a frozen rank blocks nobody else.
//!
//! A rank that has answered its last command is idle and has an empty socket. A short command then
//! cannot block, and is sent at once: with drafts, the card would wait for the thread to wake.

use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};

use crynux_protocol::codec::{self, CodecError};
use crynux_protocol::frames::Frames;
use crynux_protocol::message::{Command, Generation, Report};
use ipc_channel::IpcError;
use ipc_channel::ipc::{IpcBytesReceiver, IpcBytesSender, IpcOneShotServer, IpcSender};

use super::address::{self, Address};

type Channels = (IpcBytesSender, IpcBytesReceiver);

/// Far less than any socket's buffer.
const MAX_DIRECT_BYTES: usize = 4096;

pub struct Link {
    /// Commands wait here until the rank has connected.
    queue: mpsc::Sender<Frames>,
    direct: Arc<Mutex<Direct>>,
}

#[derive(Default)]
struct Direct {
    /// The last command, if it was a step.
    last_step: Option<(Generation, u64)>,
    /// Only while that step has been answered.
    commands: Option<IpcBytesSender>,
}

/// The thread that reads a rank's reports. It ends with the rank.
pub struct Listener {
    pub address: Address,
    reader: Option<JoinHandle<()>>,
}

pub fn open(
    on_report: impl Fn(Result<Report, CodecError>) + Send + 'static,
) -> io::Result<(Link, Listener)> {
    address::choose_temp_folder();
    let (server, socket) = IpcOneShotServer::<Channels>::new()?;
    let address = Address::take_over(socket);
    let (queue, queued) = mpsc::channel::<Frames>();
    let direct = Arc::<Mutex<Direct>>::default();
    let shared = direct.clone();
    let reader = thread::spawn(move || {
        let Ok((_, (commands, reports))) = server.accept() else { return };
        let own = commands.clone();
        let send = move |frames: Frames| frames.chunks().try_for_each(|chunk| commands.send(chunk));
        thread::spawn(move || queued.into_iter().try_for_each(send));
        loop {
            let report = match reports.recv() {
                Ok(frame) => codec::decode(&frame),
                Err(IpcError::Io(error)) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(_) => return,
            };
            if let (Ok(Report::Stepped { generation, number, .. }), Ok(mut direct)) =
                (&report, shared.lock())
                && direct.last_step == Some((*generation, *number))
            {
                direct.commands = Some(own.clone());
            }
            on_report(report);
        }
    });
    Ok((Link { queue, direct }, Listener { address, reader: Some(reader) }))
}

impl Link {
    /// A rank that has died gets nothing, and its exit tells the supervisor.
    pub fn send(&self, command: &Command) -> Result<(), CodecError> {
        let frames = Frames::of(command)?;
        let commands = self.direct.lock().ok().and_then(|mut direct| {
            direct.last_step = match command {
                Command::Step { generation, step } => Some((*generation, step.number)),
                _ => None,
            };
            direct.commands.take()
        });
        let is_short = frames.chunks().map(<[u8]>::len).sum::<usize>() <= MAX_DIRECT_BYTES;
        match commands.filter(|_| is_short && frames.chunks().count() == 1) {
            Some(commands) => drop(frames.chunks().try_for_each(|chunk| commands.send(chunk))),
            None => drop(self.queue.send(frames)),
        }
        Ok(())
    }
}

impl Drop for Listener {
    /// Waits for the last reports of a rank that has ended.
    fn drop(&mut self) {
        // If the rank never connected, only a connection gets the reader out of `accept`.
        drop(IpcSender::<Channels>::connect(self.address.path.clone()));
        if let Some(reader) = self.reader.take() {
            let _ = reader.join();
        }
    }
}
