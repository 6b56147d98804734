//! Encrypted frames over TCP between two launchers that share a secret.
//!
//! After the [`handshake`], a frame is one Noise message that holds its length, and then its bytes
//! in as many more as they need. No length is sent in clear, so a changed one is noticed at once.

use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crynux_protocol::codec::{self, CodecError, MAX_FRAME_BYTES};
use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::StatelessTransportState;

use super::handshake::{self, PresharedKey, Side};

/// Noise's limit on a message, which includes its tag.
const MESSAGE_BYTES: usize = 65_535;
const TAG_BYTES: usize = 16;
const PAYLOAD_BYTES: usize = MESSAGE_BYTES - TAG_BYTES;
/// An idle side sends an empty frame this often.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this long without a frame the other machine counts as lost.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("it is not a crynux-launch of this version")]
    WrongProtocol,
    #[error("it has a different secret")]
    WrongSecret,
    #[error("a frame was altered in transit")]
    Tampered,
    #[error("it has closed the connection")]
    Closed,
    #[error("it has been silent for {READ_TIMEOUT:?}")]
    TimedOut,
    #[error("cannot encrypt: {0}")]
    Noise(snow::Error),
    #[error(transparent)]
    Codec(#[from] CodecError),
    #[error(transparent)]
    Io(io::Error),
}

impl From<snow::Error> for WireError {
    fn from(error: snow::Error) -> Self {
        Self::Noise(error)
    }
}

impl From<io::Error> for WireError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                Self::Closed
            }
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Self::TimedOut,
            _ => Self::Io(error),
        }
    }
}

/// One direction of a connection. Each has its own key and counts its own nonces.
struct Direction {
    stream: Arc<TcpStream>,
    noise: Arc<StatelessTransportState>,
    nonce: u64,
    message: Vec<u8>,
}

pub struct Writer(Direction);

/// Dropping it closes the connection.
pub struct Reader(Direction);

pub fn open(
    stream: Arc<TcpStream>,
    side: Side,
    key: &PresharedKey,
) -> Result<(Writer, Reader), WireError> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(READ_TIMEOUT))?;
    let noise = Arc::new(handshake::perform(&stream, side, key)?);
    let direction = || Direction {
        stream: stream.clone(),
        noise: noise.clone(),
        nonce: 0,
        message: vec![0; MESSAGE_BYTES],
    };
    Ok((Writer(direction()), Reader(direction())))
}

impl Writer {
    pub fn write(&mut self, frame: &[u8]) -> Result<(), WireError> {
        let Direction { stream, noise, nonce, message } = &mut self.0;
        // A short frame leaves in one packet.
        let mut stream = BufWriter::new(&**stream);
        let length = (frame.len() as u32).to_be_bytes();
        for payload in [&length[..]].into_iter().chain(frame.chunks(PAYLOAD_BYTES)) {
            let size = noise.write_message(*nonce, payload, message)?;
            *nonce += 1;
            stream.write_all(&message[..size])?;
        }
        Ok(stream.flush()?)
    }

    /// Moves the writer to a thread, so that a stalled machine blocks nobody.
    pub fn detach(mut self) -> Sender {
        let (queue, frames) = mpsc::channel::<Vec<u8>>();
        std::thread::spawn(move || {
            loop {
                let frame = match frames.recv_timeout(HEARTBEAT) {
                    Ok(frame) => frame,
                    Err(RecvTimeoutError::Timeout) => Vec::new(),
                    Err(RecvTimeoutError::Disconnected) => break,
                };
                if self.write(&frame).is_err() {
                    break;
                }
            }
            let _ = self.0.stream.shutdown(Shutdown::Write);
        });
        Sender(queue)
    }
}

/// Queues messages for the writer thread. The connection stays open while any clone exists.
#[derive(Clone)]
pub struct Sender(mpsc::Sender<Vec<u8>>);

impl Sender {
    /// A message to a lost machine is dropped. The connection's reader reports the loss.
    pub fn try_send(&self, message: &impl Serialize) -> Result<(), CodecError> {
        codec::encode(message).map(|frame| drop(self.0.send(frame)))
    }

    /// For a message that is always far below the frame limit.
    pub fn send(&self, message: &impl Serialize) {
        let _ = self.try_send(message).inspect_err(|error| tracing::error!("{error}"));
    }
}

impl Reader {
    /// The next frame that is not a heartbeat.
    pub fn read(&mut self) -> Result<Vec<u8>, WireError> {
        loop {
            let mut length = [0; 4];
            self.decrypt(&mut length)?;
            let length = u32::from_be_bytes(length) as usize;
            if length > MAX_FRAME_BYTES {
                return Err(CodecError::TooLarge(length).into());
            }
            let mut frame = vec![0; length];
            frame.chunks_mut(PAYLOAD_BYTES).try_for_each(|payload| self.decrypt(payload))?;
            if length > 0 {
                return Ok(frame);
            }
        }
    }

    /// Fills `payload` from the next message.
    fn decrypt(&mut self, payload: &mut [u8]) -> Result<(), WireError> {
        let Direction { stream, noise, nonce, message } = &mut self.0;
        let message = &mut message[..payload.len() + TAG_BYTES];
        (&**stream).read_exact(message)?;
        noise.read_message(*nonce, message, payload).map_err(|_| WireError::Tampered)?;
        *nonce += 1;
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T, WireError> {
        Ok(codec::decode(&self.read()?)?)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let _ = self.0.stream.shutdown(Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::sync::LazyLock;
    use std::thread;

    use super::*;

    type End = Result<(Writer, Reader), WireError>;

    static KEY: LazyLock<PresharedKey> = LazyLock::new(|| PresharedKey::derive("one"));

    fn sockets() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connected = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (listener.accept().unwrap().0, connected)
    }

    fn connect(followers_key: &PresharedKey) -> (End, End) {
        let (accepted, connected) = sockets();
        let leader = thread::spawn(|| open(accepted.into(), Side::Leader, &KEY));
        let follower = open(connected.into(), Side::Follower, followers_key);
        (leader.join().unwrap(), follower)
    }

    /// What the leader sends for the frame `hello`, and the follower's reader.
    fn record() -> (Vec<u8>, Reader) {
        let (leader, follower) = connect(&KEY);
        let ((mut writer, open), (_, reader)) = (leader.unwrap(), follower.unwrap());
        writer.write(b"hello").unwrap();
        drop(open);
        let mut sent = Vec::new();
        (&*reader.0.stream).read_to_end(&mut sent).unwrap();
        (sent, reader)
    }

    /// Has `reader` get these bytes, and then the end of the stream.
    fn feed(reader: &mut Reader, bytes: &[u8]) {
        let (accepted, mut connected) = sockets();
        connected.write_all(bytes).unwrap();
        reader.0.stream = accepted.into();
    }

    #[test]
    fn both_sides_learn_that_the_secrets_differ() {
        let (leader, follower) = connect(&PresharedKey::derive("two"));
        assert!(matches!(leader, Err(WireError::WrongSecret)));
        assert!(matches!(follower, Err(WireError::WrongSecret)));
    }

    #[test]
    fn another_version_of_the_wire_is_named_on_either_side() {
        for side in [Side::Leader, Side::Follower] {
            let (ours, mut theirs) = sockets();
            theirs.write_all(b"crynux-launch 1\n").unwrap();
            assert!(matches!(open(ours.into(), side, &KEY), Err(WireError::WrongProtocol)));
        }
    }

    #[test]
    fn frames_of_every_size_arrive_whole() {
        let (leader, follower) = connect(&KEY);
        let ((mut writer, _open), (_, mut reader)) = (leader.unwrap(), follower.unwrap());
        let sizes = [1, PAYLOAD_BYTES - 1, PAYLOAD_BYTES, PAYLOAD_BYTES + 1, MAX_FRAME_BYTES];
        let bytes = Vec::from_iter(0..251).repeat(MAX_FRAME_BYTES / 250);
        thread::scope(|scope| {
            scope.spawn(|| {
                for size in sizes {
                    writer.write(b"").unwrap();
                    writer.write(&bytes[..size]).unwrap();
                }
            });
            for size in sizes {
                assert!(reader.read().unwrap() == bytes[..size], "{size}");
            }
        });
    }

    #[test]
    fn a_change_to_any_byte_of_a_frame_is_noticed() {
        let (sent, mut reader) = record();
        assert_eq!(sent.len(), 4 + 5 + 2 * TAG_BYTES);
        for index in 0..sent.len() {
            let mut changed = sent.clone();
            changed[index] ^= 1;
            reader.0.nonce = 0;
            feed(&mut reader, &changed);
            assert!(matches!(reader.read(), Err(WireError::Tampered)), "{index}");
        }
    }

    #[test]
    fn a_frame_counts_once_and_only_on_its_own_connection() {
        let ((sent, mut reader), (_, mut other)) = (record(), record());
        feed(&mut reader, &sent.repeat(2));
        assert_eq!(reader.read().unwrap(), b"hello");
        assert!(matches!(reader.read(), Err(WireError::Tampered)));
        feed(&mut other, &sent);
        assert!(matches!(other.read(), Err(WireError::Tampered)));
    }
}
