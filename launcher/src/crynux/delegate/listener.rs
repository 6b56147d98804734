//! The loopback port on which we act as the delegate's node, and as a stub of its relay.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::crynux::wire::Hello;
use crate::crynux::wire::socket::{self, Frame, Writer};
use crate::util::process::Exit;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: u64 = 1 << 16;

/// Connections are numbered, so that a late message from an old one is ignored.
pub enum Event {
    /// It now waits for its welcome.
    Connected {
        connection: i64,
        writer: Box<Writer>,
        hello: Hello,
    },
    Sent {
        connection: i64,
        frame: Frame,
    },
    Disconnected {
        connection: i64,
        why: String,
    },
    Exited(Exit),
}

pub struct Listener {
    address: SocketAddr,
    /// A path that only the delegate is told, since its answers go to the network in our name.
    secret: String,
    closed: Arc<AtomicBool>,
}

impl Listener {
    pub fn start(events: mpsc::Sender<Event>) -> io::Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let secret = format!("{:016x}", RandomState::new().hash_one(0));
        let listener = Self { address: port.local_addr()?, secret, closed: Arc::default() };
        let (closed, upgrade) = (listener.closed.clone(), format!("GET /{}/ ", listener.secret));
        thread::spawn(move || {
            let streams = port.incoming().take_while(|_| !closed.load(Ordering::SeqCst));
            for (connection, stream) in (1..).zip(streams.flatten()) {
                let (events, upgrade) = (events.clone(), upgrade.clone());
                thread::spawn(move || {
                    if let Err(why) = serve(stream, &upgrade, connection, &events) {
                        let _ =
                            events.send(Event::Disconnected { connection, why: why.to_string() });
                    }
                });
            }
        });
        Ok(listener)
    }

    /// A URL without its scheme.
    pub fn address(&self) -> String {
        format!("{}/{}", self.address, self.secret)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::SeqCst);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect_timeout(&self.address, REQUEST_TIMEOUT);
    }
}

fn serve(
    stream: TcpStream,
    upgrade: &str,
    connection: i64,
    events: &mpsc::Sender<Event>,
) -> Result<(), Box<dyn std::error::Error>> {
    stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    // A client writes its request line in one piece.
    let mut start = vec![0; upgrade.len()];
    stream.peek(&mut start)?;
    if start != upgrade.as_bytes() {
        return Ok(acknowledge(&stream)?);
    }
    let (mut reader, writer) = socket::accept(stream)?;
    let hello = Hello::parse(reader.read_text()?)?;
    reader.clear_read_timeout()?;
    events.send(Event::Connected { connection, writer: Box::new(writer), hello })?;
    loop {
        events.send(Event::Sent { connection, frame: reader.read()? })?;
    }
}

/// Answers the delegate's registration, which would double ours at the real relay.
fn acknowledge(mut stream: &TcpStream) -> io::Result<()> {
    for line in BufReader::new(stream.take(MAX_REQUEST_BYTES)).lines() {
        if line?.is_empty() {
            break;
        }
    }
    stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}")
}
