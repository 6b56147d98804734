//! Any machine but the first: it finds the leader, does as it is told, and finds it again.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::handshake::Side;
use super::wire::{self, Reader, Sender, WireError, Writer};
use super::{ClusterError, ClusterSlots, Hello, LeaderMessage, Place, Purpose};
use crate::util::process;

const REDIAL: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(200);
/// A scheduler signals all machines at about the same time.
const DRAIN_NOTICE: Duration = Duration::from_secs(1);

/// What a follower does for the leader. Dropping it ends its processes.
pub trait FollowerRole {
    type Event: Send + 'static;

    fn obey(&mut self, order: LeaderMessage);
    fn handle(&mut self, event: Self::Event);
    /// Called several times a second.
    fn tick(&mut self) {}
}

/// The way to [`FollowerRole::handle`], from any thread.
pub type RoleSender<E> = Arc<dyn Fn(E) + Send + Sync>;

enum Input<E> {
    LeaderMessage(Result<LeaderMessage, WireError>),
    Own(E),
}

/// Returns when the leader has ended. `begin` is called each time that the leader is found.
pub fn follow<D: FollowerRole>(
    place: &Place,
    hello: &Hello,
    begin: impl Fn(ClusterSlots, Sender, RoleSender<D::Event>) -> D,
) -> Result<(), ClusterError> {
    let is_draining = Arc::new(AtomicBool::new(false));
    if hello.purpose == Purpose::Ranks {
        let is_draining = is_draining.clone();
        process::linger_on_sigterm(move || {
            std::thread::sleep(DRAIN_NOTICE);
            while is_draining.load(SeqCst) {
                std::thread::sleep(TICK);
            }
        });
    }
    loop {
        let (writer, reader) = find_leader(place, hello)?;
        tracing::info!("{} has joined {}", hello.name(), place.rendezvous);
        match serve(writer.detach(), reader, &begin, &is_draining) {
            Ok(outcome) => return outcome,
            Err(why) => tracing::warn!("the first machine is lost: {why}; waiting for it"),
        }
        is_draining.store(false, SeqCst);
    }
}

fn find_leader(place: &Place, hello: &Hello) -> Result<(Writer, Reader), ClusterError> {
    let (address, deadline) = (&place.rendezvous, Instant::now() + place.patience);
    let mut has_said_so = false;
    loop {
        match greet(place, hello) {
            Ok(verdict) => return verdict.map_err(ClusterError::Refused),
            Err(why @ (WireError::Stranger | WireError::WrongSecret)) => {
                return Err(ClusterError::Refused(format!("cannot join {address}: {why}")));
            }
            Err(why) if Instant::now() >= deadline => {
                return Err(ClusterError::Late(format!("cannot reach {address}: {why}")));
            }
            Err(why) if !std::mem::replace(&mut has_said_so, true) => {
                tracing::info!("waiting for the first machine at {address} ({why})");
            }
            Err(_) => {}
        }
        std::thread::sleep(REDIAL);
    }
}

/// The inner error is the leader's refusal.
fn greet(place: &Place, hello: &Hello) -> Result<Result<(Writer, Reader), String>, WireError> {
    let mut stream = Err(io::Error::other("its name has no address"));
    for address in (place.rendezvous.host.as_str(), place.rendezvous.port).to_socket_addrs()? {
        stream = stream.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    let stream = stream.map_err(WireError::Io)?;
    // Dialling a free port of one's own machine often enough ends in a connection to oneself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(WireError::Closed);
    }
    let (mut writer, mut reader) = wire::open(stream.into(), Side::Follower, &place.key)?;
    writer.write(&serde_json::to_vec(hello).map_err(io::Error::from)?)?;
    let verdict: Result<(), String> =
        serde_json::from_slice(&reader.read()?).map_err(|_| WireError::Stranger)?;
    Ok(verdict.map(|()| (writer, reader)))
}

/// The outer error is the loss of the leader.
fn serve<D: FollowerRole>(
    leader: Sender,
    mut reader: Reader,
    begin: impl Fn(ClusterSlots, Sender, RoleSender<D::Event>) -> D,
    is_draining: &AtomicBool,
) -> Result<Result<(), ClusterError>, WireError> {
    let (inputs, received) = mpsc::channel();
    let orders = inputs.clone();
    std::thread::spawn(move || {
        loop {
            let order = reader.receive();
            let is_last = order.is_err();
            if orders.send(Input::LeaderMessage(order)).is_err() || is_last {
                return;
            }
        }
    });
    let post: RoleSender<D::Event> = Arc::new(move |event| drop(inputs.send(Input::Own(event))));
    let (mut duty, mut next_tick) = (None::<D>, Instant::now());
    loop {
        match received.recv_timeout(next_tick.saturating_duration_since(Instant::now())) {
            Ok(Input::LeaderMessage(order)) => match order? {
                LeaderMessage::Begin(roster) => {
                    duty = Some(begin(roster, leader.clone(), post.clone()))
                }
                LeaderMessage::Draining => is_draining.store(true, SeqCst),
                LeaderMessage::Dismiss(None) => return Ok(Ok(())),
                LeaderMessage::Dismiss(Some((code, why))) => {
                    return Ok(Err(ClusterError::LeaderFailed(code, why)));
                }
                LeaderMessage::Replaced => {
                    let why = "another launcher has come with the same --node-rank";
                    return Ok(Err(ClusterError::Refused(why.into())));
                }
                order => duty.as_mut().map_or((), |duty| duty.obey(order)),
            },
            Ok(Input::Own(event)) => duty.as_mut().map_or((), |duty| duty.handle(event)),
            Err(_) => {}
        }
        if Instant::now() >= next_tick {
            duty.iter_mut().for_each(D::tick);
            next_tick = Instant::now() + TICK;
        }
    }
}
