//! The channels to one rank. Each direction has a thread, so a frozen rank blocks nobody else.

use std::io;
use std::sync::{Once, mpsc};
use std::thread::{self, JoinHandle};

use crynux_protocol::codec::{self, CodecError};
use crynux_protocol::message::{Command, Report};
use ipc_channel::IpcError;
use ipc_channel::ipc::{IpcBytesReceiver, IpcBytesSender, IpcOneShotServer, IpcSender};

/// A socket's path is silently cut at 107 bytes, and ipc-channel adds 18 to the folder's.
const MAX_TEMP_FOLDER_BYTES: usize = 80;

type Channels = (IpcBytesSender, IpcBytesReceiver);

/// Commands wait here until the rank has connected.
pub struct Link(mpsc::Sender<Vec<u8>>);

/// The reading side, which ends with the rank.
pub struct Listener {
    pub socket: String,
    reader: Option<JoinHandle<()>>,
}

pub fn open(
    on_report: impl Fn(Result<Report, CodecError>) + Send + 'static,
) -> io::Result<(Link, Listener)> {
    static CHOOSE_FOLDER: Once = Once::new();
    CHOOSE_FOLDER.call_once(|| {
        let folder = std::env::temp_dir();
        let fits = folder.to_str().is_some_and(|path| path.len() <= MAX_TEMP_FOLDER_BYTES);
        if !fits || !folder.is_dir() {
            let _ = tempfile::env::override_temp_dir("/tmp".as_ref());
        }
    });
    let (server, socket) = IpcOneShotServer::<Channels>::new()?;
    let (queue, frames) = mpsc::channel::<Vec<u8>>();
    let reader = thread::spawn(move || {
        let Ok((_, (commands, reports))) = server.accept() else { return };
        thread::spawn(move || frames.into_iter().try_for_each(|frame| commands.send(&frame)));
        loop {
            match reports.recv() {
                Ok(frame) => on_report(codec::decode(&frame)),
                Err(IpcError::Io(error)) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => return,
            }
        }
    });
    Ok((Link(queue), Listener { socket, reader: Some(reader) }))
}

impl Link {
    /// A rank that has died gets nothing, and its exit tells the supervisor.
    pub fn send(&self, command: &Command) -> Result<(), CodecError> {
        let _ = self.0.send(codec::encode(command)?);
        Ok(())
    }
}

impl Drop for Listener {
    /// Waits for the last reports of a rank that has ended.
    fn drop(&mut self) {
        // If the rank never connected, only a connection gets the reader out of `accept`.
        drop(IpcSender::<Channels>::connect(self.socket.clone()));
        if let Some(reader) = self.reader.take() {
            let _ = reader.join();
        }
    }
}
