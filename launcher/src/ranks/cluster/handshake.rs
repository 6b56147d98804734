//! The Noise handshake by which two launchers prove their shared secret and agree on keys.
//!
//! Each side sends [`GREETING`]. The follower then begins `NNpsk0`, so whoever connects to the
//! leader without the secret gets nothing to test guesses against. The keys also depend on both
//! sides' ephemeral keys, so a secret that leaks later decrypts no recording.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::num::NonZeroU32;

use ring::pbkdf2::{self, PBKDF2_HMAC_SHA256};
use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};
use snow::{Builder, HandshakeState, StatelessTransportState};

use super::wire::WireError;

/// The number in it is the version of the wire protocol.
const GREETING: &[u8; 16] = b"crynux-launch 2\n";
const PROTOCOL: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
/// Either message is a public key, and the tag of an empty payload.
const MESSAGE_BYTES: usize = 32 + 16;
/// Noise expects a random key. These make each guess at a secret that is not random cost more.
const PBKDF2_ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Leader,
    Follower,
}

/// Not `Debug`, so that no log can show it.
#[derive(Clone)]
pub struct PresharedKey([u8; 32]);

impl PresharedKey {
    pub fn derive(secret: &str) -> Self {
        let mut key = [0; 32];
        pbkdf2::derive(PBKDF2_HMAC_SHA256, PBKDF2_ROUNDS, GREETING, secret.as_bytes(), &mut key);
        Self(key)
    }
}

/// The follower's message can be replayed, so the leader has its proof only with the first frame.
pub fn perform(
    mut stream: &TcpStream,
    side: Side,
    key: &PresharedKey,
) -> Result<StatelessTransportState, WireError> {
    stream.write_all(GREETING)?;
    if read_array(stream)? != *GREETING {
        return Err(WireError::WrongProtocol);
    }
    // ring has no X25519 that snow can use.
    let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
    let builder = Builder::with_resolver(PROTOCOL.parse()?, Box::new(resolver));
    let builder = builder.prologue(GREETING)?.psk(0, &key.0)?;
    let mut noise;
    match side {
        Side::Follower => {
            noise = builder.build_initiator()?;
            send(stream, &mut noise)?;
            receive(stream, &mut noise)?;
        }
        Side::Leader => {
            noise = builder.build_responder()?;
            // A wrong message is answered with a wrong one, so that the follower knows why.
            receive(stream, &mut noise).inspect_err(|error| {
                if matches!(error, WireError::WrongSecret) {
                    let _ = stream.write_all(&[0; MESSAGE_BYTES]);
                }
            })?;
            send(stream, &mut noise)?;
        }
    }
    Ok(noise.into_stateless_transport_mode()?)
}

fn send(mut stream: &TcpStream, noise: &mut HandshakeState) -> Result<(), WireError> {
    let mut message = [0; MESSAGE_BYTES];
    noise.write_message(&[], &mut message)?;
    Ok(stream.write_all(&message)?)
}

fn receive(stream: &TcpStream, noise: &mut HandshakeState) -> Result<(), WireError> {
    let message: [u8; MESSAGE_BYTES] = read_array(stream)?;
    noise.read_message(&message, &mut []).map(drop).map_err(|_| WireError::WrongSecret)
}

fn read_array<const N: usize>(mut stream: &TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}
