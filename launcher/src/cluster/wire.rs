//! Frames over TCP between two launchers that share a secret.
//!
//! Each side sends [`GREETING`] and 32 random bytes. The follower proves the secret first, so a
//! stranger gets nothing to guess it by. From then on a frame is its length, its bytes and an
//! HMAC-SHA-256 of its number and bytes. Frames are not encrypted, and neither is what NCCL carries.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crynux_protocol::codec::{self, CodecError, MAX_FRAME_BYTES};
use ring::hmac::{self, HMAC_SHA256, Key};
use ring::rand::{SecureRandom, SystemRandom};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Its number is the version of all that follows.
const GREETING: &[u8; 16] = b"crynux-launch 1\n";
/// A side with nothing to say sends an empty frame this often.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this the other machine counts as lost.
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Leader,
    Follower,
}

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("it is not a crynux-launch of this version")]
    Stranger,
    #[error("it has another secret")]
    WrongSecret,
    #[error("a frame was changed on its way")]
    Forged,
    #[error("it has closed the connection")]
    Closed,
    #[error("it has been silent for {SILENCE:?}")]
    Silent,
    #[error(transparent)]
    Codec(#[from] CodecError),
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for WireError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                Self::Closed
            }
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Self::Silent,
            _ => Self::Io(error),
        }
    }
}

/// One direction of a connection.
struct Lane {
    stream: TcpStream,
    key: Key,
    frames: u64,
}

pub struct Writer(Lane);

/// Dropping it closes the connection.
pub struct Reader(Lane);

pub fn open(
    mut stream: TcpStream,
    side: Side,
    secret: &str,
) -> Result<(Writer, Reader), WireError> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(SILENCE))?;
    let mut own = [0; 32];
    SystemRandom::new().fill(&mut own).map_err(|_| io::Error::other("no random numbers"))?;
    stream.write_all(&[&GREETING[..], &own].concat())?;
    if read_array(&mut stream)? != *GREETING {
        return Err(WireError::Stranger);
    }
    let theirs: [u8; 32] = read_array(&mut stream)?;
    let nonces = if side == Side::Leader { [own, theirs] } else { [theirs, own] }.concat();
    let secret = Key::new(HMAC_SHA256, secret.as_bytes());
    let text = |purpose: &str| [&nonces, purpose.as_bytes()].concat();
    let sign = |purpose| hmac::sign(&secret, &text(purpose));
    let expect = |stream: &mut TcpStream, purpose| {
        let proof: [u8; 32] = read_array(stream)?;
        hmac::verify(&secret, &text(purpose), &proof).map_err(|_| WireError::WrongSecret)
    };
    let (sent, received) = match side {
        Side::Follower => {
            stream.write_all(sign("follower").as_ref())?;
            expect(&mut stream, "leader")?;
            ("news", "orders")
        }
        Side::Leader => {
            // A wrong proof is answered with a wrong one, so that the follower knows why.
            expect(&mut stream, "follower").inspect_err(|_| drop(stream.write_all(&[0; 32])))?;
            stream.write_all(sign("leader").as_ref())?;
            ("orders", "news")
        }
    };
    let lane = |stream, purpose| Lane {
        stream,
        key: Key::new(HMAC_SHA256, sign(purpose).as_ref()),
        frames: 0,
    };
    Ok((Writer(lane(stream.try_clone()?, sent)), Reader(lane(stream, received))))
}

fn read_array<const N: usize>(stream: &mut TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

impl Lane {
    /// What the next frame's tag is made of begins with this.
    fn next_number(&mut self) -> [u8; 8] {
        self.frames += 1;
        self.frames.to_be_bytes()
    }
}

impl Writer {
    pub fn write(&mut self, frame: &[u8]) -> io::Result<()> {
        let mut tag = hmac::Context::with_key(&self.0.key);
        tag.update(&self.0.next_number());
        tag.update(frame);
        let length = (frame.len() as u32).to_be_bytes();
        self.0.stream.write_all(&[&length, frame, tag.sign().as_ref()].concat())
    }

    /// From here on a thread writes, so that a stalled machine blocks nobody.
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

/// The connection stays open for as long as there is one.
#[derive(Clone)]
pub struct Sender(mpsc::Sender<Vec<u8>>);

impl Sender {
    /// A machine that is lost gets nothing, and its reader says so.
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
            let length = u32::from_be_bytes(read_array(&mut self.0.stream)?) as usize;
            if length > MAX_FRAME_BYTES {
                return Err(WireError::Forged);
            }
            let mut signed = self.0.next_number().to_vec();
            let start = signed.len();
            signed.resize(start + length, 0);
            self.0.stream.read_exact(&mut signed[start..])?;
            let tag: [u8; 32] = read_array(&mut self.0.stream)?;
            hmac::verify(&self.0.key, &signed, &tag).map_err(|_| WireError::Forged)?;
            if length > 0 {
                return Ok(signed.split_off(start));
            }
        }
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

    use super::*;

    type End = Result<(Writer, Reader), WireError>;

    fn connect(leaders_secret: &'static str, followers_secret: &str) -> (End, End) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let accept = move || open(listener.accept().unwrap().0, Side::Leader, leaders_secret);
        let leader = std::thread::spawn(accept);
        let follower = open(stream, Side::Follower, followers_secret);
        (leader.join().unwrap(), follower)
    }

    #[test]
    fn both_sides_learn_that_the_secrets_differ() {
        let (leader, follower) = connect("one", "two");
        assert!(matches!(leader, Err(WireError::WrongSecret)));
        assert!(matches!(follower, Err(WireError::WrongSecret)));
    }

    #[test]
    fn frames_arrive_and_a_repeated_one_is_refused() {
        let (leader, follower) = connect("one", "one");
        let ((mut writer, _open), (_, mut reader)) = (leader.unwrap(), follower.unwrap());
        [&b"first"[..], b"", b"second"].iter().for_each(|frame| writer.write(frame).unwrap());
        writer.0.frames -= 1;
        writer.write(b"second").unwrap();
        assert_eq!([reader.read().unwrap(), reader.read().unwrap()], [&b"first"[..], b"second"]);
        assert!(matches!(reader.read(), Err(WireError::Forged)));
    }
}
