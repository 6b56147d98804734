//! The channels to one rank. Each direction has a thread, so a frozen rank blocks nobody else.

use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use crynux_protocol::codec::{self, CodecError};
use crynux_protocol::frames::Frames;
use crynux_protocol::message::{Command, Report};
use ipc_channel::IpcError;
use ipc_channel::ipc::{IpcBytesReceiver, IpcBytesSender, IpcOneShotServer, IpcSender};

use super::address::{self, Address};

type Channels = (IpcBytesSender, IpcBytesReceiver);

/// Commands wait here until the rank has connected.
pub struct Link(mpsc::Sender<Frames>);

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
    let reader = thread::spawn(move || {
        let Ok((_, (commands, reports))) = server.accept() else { return };
        let send = move |frames: Frames| frames.chunks().try_for_each(|chunk| commands.send(chunk));
        thread::spawn(move || queued.into_iter().try_for_each(send));
        loop {
            match reports.recv() {
                Ok(frame) => on_report(codec::decode(&frame)),
                Err(IpcError::Io(error)) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => return,
            }
        }
    });
    Ok((Link(queue), Listener { address, reader: Some(reader) }))
}

impl Link {
    /// A rank that has died gets nothing, and its exit tells the supervisor.
    pub fn send(&self, command: &Command) -> Result<(), CodecError> {
        let _ = self.0.send(Frames::of(command)?);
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
