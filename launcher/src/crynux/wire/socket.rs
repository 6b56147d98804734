//! A WebSocket in two halves, so that one thread can go on reading while another works.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tungstenite::WebSocket;
use tungstenite::client::IntoClientRequest;
use tungstenite::error::{CapacityError, ProtocolError};
use tungstenite::protocol::{Role, WebSocketConfig};

pub use tungstenite::Message as Frame;

/// Room for the largest task after a second round of JSON escapes.
pub const MAX_FRAME_BYTES: usize = 256 << 20;
/// The limit for connecting, for the handshake, and for each write.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    #[error("the socket was closed")]
    Closed,
    #[error("the other end was silent for {} s", TIMEOUT.as_secs())]
    TimedOut,
    #[error("a frame is binary, where the protocol has text")]
    Binary,
    #[error("a frame is over the limit of {} MiB", MAX_FRAME_BYTES >> 20)]
    TooLarge,
    #[error("{0}")]
    Other(String),
}

impl From<io::Error> for SocketError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Self::TimedOut,
            io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => Self::Closed,
            _ => Self::Other(error.to_string()),
        }
    }
}

impl From<tungstenite::Error> for SocketError {
    fn from(error: tungstenite::Error) -> Self {
        use tungstenite::Error::{AlreadyClosed, Capacity, ConnectionClosed, Io, Protocol};
        match error {
            Io(error) => error.into(),
            ConnectionClosed | AlreadyClosed => Self::Closed,
            Protocol(ProtocolError::ResetWithoutClosingHandshake) => Self::Closed,
            Capacity(CapacityError::MessageTooLong { .. }) => Self::TooLarge,
            error => Self::Other(error.to_string()),
        }
    }
}

/// Both halves write, since the reader answers pings. Each write goes out whole.
#[derive(Clone)]
struct SharedStream {
    stream: Arc<TcpStream>,
    writing: Arc<Mutex<()>>,
}

impl SharedStream {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        Ok(Self { stream: Arc::new(stream), writing: Arc::default() })
    }
}

impl Read for SharedStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match (&*self.stream).read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                read => return read,
            }
        }
    }
}

impl Write for SharedStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        (&*self.stream).write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Dropping it closes the socket, which also wakes the reader.
pub struct Writer(WebSocket<SharedStream>);

/// Until [`Reader::clear_read_timeout`], a long silence is an error.
pub struct Reader(WebSocket<SharedStream>);

fn limits() -> Option<WebSocketConfig> {
    let limit = Some(MAX_FRAME_BYTES);
    Some(WebSocketConfig::default().max_message_size(limit).max_frame_size(limit))
}

fn split(socket: WebSocket<SharedStream>, role: Role) -> (Reader, Writer) {
    let writer = WebSocket::from_raw_socket(socket.get_ref().clone(), role, None);
    (Reader(socket), Writer(writer))
}

/// `url` is `ws://…`. No proxy applies.
pub fn connect(url: &str) -> Result<(Reader, Writer), SocketError> {
    let request = url.into_client_request()?;
    let host = request.uri().host().unwrap_or_default().trim_matches(['[', ']']);
    let mut stream = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in (host, request.uri().port_u16().unwrap_or(80)).to_socket_addrs()? {
        stream = stream.or_else(|_| TcpStream::connect_timeout(&address, TIMEOUT));
    }
    let (socket, _) =
        tungstenite::client::client_with_config(request, SharedStream::new(stream?)?, limits())
            .map_err(|error| SocketError::Other(error.to_string()))?;
    Ok(split(socket, Role::Client))
}

pub fn accept(stream: TcpStream) -> Result<(Reader, Writer), SocketError> {
    let socket = tungstenite::accept_with_config(SharedStream::new(stream)?, limits())
        .map_err(|error| SocketError::Other(error.to_string()))?;
    Ok(split(socket, Role::Server))
}

impl Reader {
    /// Reads the next text or binary frame. Empty text frames are keep-alives, and are skipped.
    pub fn read(&mut self) -> Result<Frame, SocketError> {
        loop {
            match self.0.read()? {
                Frame::Close(_) => return Err(SocketError::Closed),
                frame if frame.is_binary() || frame.is_text() && !frame.is_empty() => {
                    return Ok(frame);
                }
                _ => {}
            }
        }
    }

    pub fn read_text(&mut self) -> Result<String, SocketError> {
        match self.read()? {
            Frame::Text(text) => Ok(text.as_str().to_owned()),
            _ => Err(SocketError::Binary),
        }
    }

    pub fn clear_read_timeout(&self) -> Result<(), SocketError> {
        Ok(self.0.get_ref().stream.set_read_timeout(None)?)
    }
}

impl Writer {
    pub fn send(&mut self, frame: impl Into<Frame>) -> Result<(), SocketError> {
        Ok(self.0.send(frame.into())?)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let stream = self.0.get_ref().stream.clone();
        // The close frame is not worth waiting for a peer that has stopped reading.
        let _ = stream.set_write_timeout(Some(Duration::from_millis(100)));
        let _ = self.0.close(None);
        let _ = stream.shutdown(Shutdown::Both);
    }
}
