//! A follower's main loop: it connects to the leader, carries out its messages, and reconnects.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::handshake::Side;
use super::wire::{self, Reader, Sender, WireError, Writer};
use super::{ClusterConfig, ClusterError, ClusterSlots, Hello, LeaderMessage, Purpose};
use crate::util::process;

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(200);
/// How long after its own SIGTERM a follower waits for the leader's `Draining`. A job scheduler
/// signals all machines at about the same time.
const DRAIN_MESSAGE_WAIT: Duration = Duration::from_secs(1);

/// What a follower does for the leader. Dropping it ends its processes.
pub trait FollowerRole {
    type Event: Send + 'static;

    fn on_leader_message(&mut self, message: LeaderMessage);
    fn handle(&mut self, event: Self::Event);
    /// Called several times a second.
    fn tick(&mut self) {}
}

/// Sends an event to [`FollowerRole::handle`] from any thread.
pub type RoleSender<E> = Arc<dyn Fn(E) + Send + Sync>;

enum Input<E> {
    Leader(Result<LeaderMessage, WireError>),
    Local(E),
}

/// Returns when the leader has exited. `new_role` is called after each connection to the leader.
pub fn follow<R: FollowerRole>(
    config: &ClusterConfig,
    hello: &Hello,
    new_role: impl Fn(ClusterSlots, Sender, RoleSender<R::Event>) -> R,
) -> Result<(), ClusterError> {
    let is_draining = Arc::new(AtomicBool::new(false));
    if hello.purpose == Purpose::Ranks {
        let is_draining = is_draining.clone();
        process::linger_on_sigterm(move || {
            std::thread::sleep(DRAIN_MESSAGE_WAIT);
            while is_draining.load(SeqCst) {
                std::thread::sleep(TICK);
            }
        });
    }
    loop {
        let (writer, reader) = connect_with_retries(config, hello)?;
        tracing::info!("{} has joined {}", hello.name(), config.rendezvous);
        match serve(writer.detach(), reader, &new_role, &is_draining) {
            Ok(outcome) => return outcome,
            Err(why) => tracing::warn!("the first machine is lost: {why}; waiting for it"),
        }
        is_draining.store(false, SeqCst);
    }
}

fn connect_with_retries(
    config: &ClusterConfig,
    hello: &Hello,
) -> Result<(Writer, Reader), ClusterError> {
    let (address, deadline) = (&config.rendezvous, Instant::now() + config.rendezvous_timeout);
    let mut has_logged = false;
    loop {
        match connect(config, hello) {
            Ok(result) => return result.map_err(ClusterError::Refused),
            Err(why @ (WireError::WrongProtocol | WireError::WrongSecret)) => {
                return Err(ClusterError::Refused(format!("cannot join {address}: {why}")));
            }
            Err(why) if Instant::now() >= deadline => {
                return Err(ClusterError::TimedOut(format!("cannot reach {address}: {why}")));
            }
            Err(why) if !std::mem::replace(&mut has_logged, true) => {
                tracing::info!("waiting for the first machine at {address} ({why})");
            }
            Err(_) => {}
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

/// The inner error is the leader's reason for rejecting this machine.
fn connect(
    config: &ClusterConfig,
    hello: &Hello,
) -> Result<Result<(Writer, Reader), String>, WireError> {
    let mut stream = Err(io::Error::other("its name has no address"));
    for address in (config.rendezvous.host.as_str(), config.rendezvous.port).to_socket_addrs()? {
        stream = stream.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    let stream = stream.map_err(WireError::Io)?;
    // Connecting to an unused local port often enough ends in a connection to oneself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(WireError::Closed);
    }
    let (mut writer, mut reader) = wire::open(stream.into(), Side::Follower, &config.key)?;
    writer.write(&serde_json::to_vec(hello).map_err(io::Error::from)?)?;
    let result: Result<(), String> =
        serde_json::from_slice(&reader.read()?).map_err(|_| WireError::WrongProtocol)?;
    Ok(result.map(|()| (writer, reader)))
}

/// The outer error is the loss of the leader.
fn serve<R: FollowerRole>(
    leader: Sender,
    mut reader: Reader,
    new_role: impl Fn(ClusterSlots, Sender, RoleSender<R::Event>) -> R,
    is_draining: &AtomicBool,
) -> Result<Result<(), ClusterError>, WireError> {
    let (inputs, received) = mpsc::channel();
    let messages = inputs.clone();
    std::thread::spawn(move || {
        loop {
            let message = reader.receive();
            let is_last = message.is_err();
            if messages.send(Input::Leader(message)).is_err() || is_last {
                return;
            }
        }
    });
    let sender: RoleSender<R::Event> =
        Arc::new(move |event| drop(inputs.send(Input::Local(event))));
    let (mut role, mut next_tick) = (None::<R>, Instant::now());
    loop {
        match received.recv_timeout(next_tick.saturating_duration_since(Instant::now())) {
            Ok(Input::Leader(message)) => match message? {
                LeaderMessage::Begin(cluster) => {
                    role = Some(new_role(cluster, leader.clone(), sender.clone()))
                }
                LeaderMessage::Draining => is_draining.store(true, SeqCst),
                LeaderMessage::Shutdown(None) => return Ok(Ok(())),
                LeaderMessage::Shutdown(Some((code, why))) => {
                    return Ok(Err(ClusterError::LeaderFailed(code, why)));
                }
                LeaderMessage::Replaced => {
                    let why = "another launcher has joined with the same --node-rank";
                    return Ok(Err(ClusterError::Refused(why.into())));
                }
                message => role.as_mut().map_or((), |role| role.on_leader_message(message)),
            },
            Ok(Input::Local(event)) => role.as_mut().map_or((), |role| role.handle(event)),
            Err(_) => {}
        }
        if Instant::now() >= next_tick {
            role.iter_mut().for_each(R::tick);
            next_tick = Instant::now() + TICK;
        }
    }
}
