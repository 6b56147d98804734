//! The leader's side of the cluster: it accepts followers, and notices when one is lost or returns.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use crynux_protocol::message::Device;

use super::handshake::Side;
use super::pending_connections::PendingConnections;
use super::wire::{self, Reader, Sender, WireError, Writer};
use super::{
    ClusterConfig, ClusterError, ClusterSlots, FollowerMessage, Hello, LeaderMessage, Purpose,
    admission,
};
use crate::devices::{HostMemory, Slot};

/// How many connections may be in their handshake at once, beyond one for each machine.
const MAX_EXTRA_PENDING: usize = 64;
/// How long the leader waits at its exit for the followers to stop their ranks.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(900);

/// A process has at most one leader, which must notify its followers however the process ends.
static LEADER: OnceLock<Arc<Leader>> = OnceLock::new();

pub struct Leader {
    config: ClusterConfig,
    hello: Hello,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By machine number.
    followers: BTreeMap<usize, Follower>,
    connections: u64,
    is_formed: bool,
    is_ending: bool,
    /// Whether a machine must come back with the cards that it had.
    requires_same_cards: bool,
    /// Why a machine that knew the secret was rejected, before the group had formed.
    rejection: Option<String>,
    listener: Option<Box<dyn Fn(usize, FollowerEvent) + Send>>,
}

struct Follower {
    hello: Hello,
    connection: u64,
    /// The connection, or why the machine is lost.
    link: Result<Sender, String>,
}

/// A follower, as of its latest connection.
#[derive(Clone)]
pub struct FollowerInfo {
    pub name: String,
    pub slots: Range<usize>,
    pub devices: Vec<Device>,
    /// The connection, or why the machine is lost.
    pub link: Result<Sender, String>,
}

pub enum FollowerEvent {
    Message(FollowerMessage),
    /// The follower was lost, or has returned.
    Changed(FollowerInfo),
}

impl Leader {
    /// Blocks until every machine has joined.
    pub fn wait_for_followers(
        config: &ClusterConfig,
        hello: Hello,
    ) -> Result<Arc<Self>, ClusterError> {
        let address = config.rendezvous.to_string();
        let listener = listen(config)
            .map_err(|cause| ClusterError::Listen { address: address.clone(), cause })?;
        let (state, changed) = Default::default();
        let leader = Arc::new(Self { config: config.clone(), hello, state, changed });
        let _ = LEADER.set(leader.clone());
        let acceptor = leader.clone();
        std::thread::spawn(move || acceptor.accept_all(&listener));
        tracing::info!("waiting on {address} until {} machines have joined", config.machines);

        let missing = |state: &State| -> Vec<String> {
            let is_here =
                |number: &usize| state.followers.get(number).is_some_and(|it| it.link.is_ok());
            (1..config.machines).filter(|it| !is_here(it)).map(|it| it.to_string()).collect()
        };
        let is_waiting =
            |state: &mut State| state.rejection.is_none() && !missing(state).is_empty();
        let waited =
            leader.changed.wait_timeout_while(leader.lock(), config.rendezvous_timeout, is_waiting);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if let Some(rejection) = state.rejection.take() {
            return Err(ClusterError::Refused(rejection));
        }
        if let numbers @ [_, ..] = &missing(&state)[..] {
            let numbers = numbers.join(", ");
            let late = format!("no machine with --node-rank {numbers} has joined {address}");
            return Err(ClusterError::TimedOut(late));
        }
        state.is_formed = true;
        state.followers.keys().for_each(|&number| leader.begin(&state, number));
        drop(state);
        Ok(leader)
    }

    pub fn config(&self) -> &ClusterConfig {
        &self.config
    }

    pub fn cluster_slots(&self) -> ClusterSlots {
        self.slots_for(&self.lock(), 0)
    }

    /// Returns the followers by number. `listener` replaces any earlier one, gets all their events
    /// from now on, and must not block.
    pub fn listen(
        &self,
        listener: impl Fn(usize, FollowerEvent) + Send + 'static,
    ) -> BTreeMap<usize, FollowerInfo> {
        let mut state = self.lock();
        state.listener = Some(Box::new(listener));
        state.followers.keys().map(|&number| (number, self.member(&state, number))).collect()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn hellos<'a>(&'a self, state: &'a State) -> impl Iterator<Item = &'a Hello> + Clone {
        [&self.hello].into_iter().chain(state.followers.values().map(|follower| &follower.hello))
    }

    fn slots_for(&self, state: &State, number: usize) -> ClusterSlots {
        let hellos = self.hellos(state);
        let slots_before = |number| hellos.clone().take(number).map(|it| it.slots.len()).sum();
        // Launchers that share a card have each counted all of its memory.
        let share = |(own, slot): (&Hello, &Slot)| {
            let has_it = |hello: &&Hello| hello.slots.iter().any(|it| it.device == slot.device);
            let free_bytes = slot.free_bytes / hellos.clone().filter(has_it).count() as u64;
            let on_its_machine = hellos.clone().filter(|hello| hello.boot == own.boot);
            let slots = on_its_machine.map(|hello| hello.slots.len()).sum();
            Slot { free_bytes, host: HostMemory { slots, ..slot.host }, ..slot.clone() }
        };
        let slots = hellos.clone().flat_map(|it| it.slots.iter().map(move |slot| (it, slot)));
        ClusterSlots {
            slots: slots.map(share).collect(),
            own: slots_before(number)..slots_before(number + 1),
            models: self.hello.models.clone(),
            is_networked: !self.config.rendezvous.is_loopback(),
        }
    }

    fn member(&self, state: &State, number: usize) -> FollowerInfo {
        let Follower { hello, link, .. } = &state.followers[&number];
        FollowerInfo {
            name: hello.name(),
            slots: self.slots_for(state, number).own,
            devices: hello.slots.iter().map(|slot| slot.device.clone()).collect(),
            link: link.clone(),
        }
    }

    fn begin(&self, state: &State, number: usize) {
        let link = state.followers[&number].link.iter();
        link.for_each(|link| link.send(&LeaderMessage::Begin(self.slots_for(state, number))));
    }

    fn notify_change(&self, state: &State, number: usize) {
        if let Some(listener) = state.listener.as_ref().filter(|_| !state.is_ending) {
            listener(number, FollowerEvent::Changed(self.member(state, number)));
        }
        self.changed.notify_all();
    }

    fn accept_all(self: Arc<Self>, listener: &TcpListener) {
        let pending = Arc::new(PendingConnections::new(self.config.machines + MAX_EXTRA_PENDING));
        loop {
            let Ok((stream, peer)) = listener.accept() else {
                std::thread::sleep(Duration::from_millis(100));
                continue;
            };
            let (leader, pending, stream) = (self.clone(), pending.clone(), Arc::new(stream));
            pending.add(&stream);
            std::thread::spawn(move || match leader.serve_connection(stream, &pending) {
                // A port probe sends nothing, and is not worth logging.
                Ok(()) | Err(WireError::Closed) => {}
                Err(error) => tracing::warn!("refused {}: {error}", peer.ip().to_canonical()),
            });
        }
    }

    /// Handles one connection, from its handshake until it closes.
    fn serve_connection(
        &self,
        stream: Arc<TcpStream>,
        pending: &PendingConnections,
    ) -> Result<(), WireError> {
        let opened = wire::open(stream.clone(), Side::Leader, &self.config.key)
            .and_then(|(writer, mut reader)| Ok((reader.read()?, writer, reader)));
        pending.remove(&stream);
        let (hello_frame, writer, reader) = opened?;
        if let Some((number, connection)) = self.register(&hello_frame, writer)? {
            self.relay(number, connection, reader);
        }
        Ok(())
    }

    fn register(
        &self,
        hello_frame: &[u8],
        mut writer: Writer,
    ) -> Result<Option<(usize, u64)>, WireError> {
        let mut state = self.lock();
        let result = admission::read_hello(hello_frame, &self.hello).and_then(|hello| {
            let others: Vec<_> = self.hellos(&state).collect();
            admission::check(&hello, &others, state.is_formed)?;
            if state.requires_same_cards {
                admission::check_cards(&hello, &others)?;
            }
            Ok(hello)
        });
        writer.write(&serde_json::to_vec(&result.as_ref().map(drop)).map_err(io::Error::from)?)?;
        let hello = match result {
            Ok(hello) => hello,
            Err(why) if state.is_formed => {
                tracing::warn!("{why}");
                return Ok(None);
            }
            Err(why) => {
                state.rejection = Some(why);
                self.changed.notify_all();
                return Ok(None);
            }
        };
        let (number, name) = (hello.number, hello.name());
        // A machine that has restarted may return before its old connection has timed out.
        if let Some(Follower { link: Ok(old), connection, .. }) = state.followers.get(&number) {
            old.send(&LeaderMessage::Replaced);
            let connection = *connection;
            self.mark_lost(&mut state, number, connection, "another launcher has taken its number");
        }
        state.connections += 1;
        let connection = state.connections;
        state.followers.insert(number, Follower { hello, connection, link: Ok(writer.detach()) });
        tracing::info!("{name} {}", if state.is_formed { "is back" } else { "has connected" });
        if state.is_formed {
            self.begin(&state, number);
        }
        self.notify_change(&state, number);
        Ok(Some((number, connection)))
    }

    fn relay(&self, number: usize, connection: u64, mut reader: Reader) {
        loop {
            let message = reader.receive();
            let mut state = self.lock();
            let is_current = state.followers[&number].connection == connection;
            match (message, &state.listener) {
                (Ok(message), Some(listener)) if is_current => {
                    listener(number, FollowerEvent::Message(message))
                }
                (Ok(_), _) => {}
                (Err(why), _) => {
                    return self.mark_lost(&mut state, number, connection, &why.to_string());
                }
            }
        }
    }

    fn mark_lost(&self, state: &mut State, number: usize, connection: u64, why: &str) {
        // Once the group has formed, the listener reports the loss.
        let should_log = !state.is_formed && !state.is_ending;
        if let Some(follower) =
            state.followers.get_mut(&number).filter(|it| it.connection == connection)
        {
            let text = format!("{} is lost: {why}", follower.hello.name());
            if should_log {
                tracing::warn!("{text}");
            }
            follower.link = Err(text);
            self.notify_change(state, number);
        }
    }

    fn broadcast(&self, message: &LeaderMessage) {
        self.lock()
            .followers
            .values()
            .flat_map(|follower| &follower.link)
            .for_each(|link| link.send(message));
    }
}

fn listen(config: &ClusterConfig) -> io::Result<TcpListener> {
    let addresses = config.rendezvous.listening_addresses().into_iter();
    let addresses: Vec<_> =
        addresses.map(|ip| SocketAddr::new(ip, config.rendezvous.port)).collect();
    TcpListener::bind(&addresses[..])
}

/// From now on, refuses a machine that comes back with other cards.
pub(super) fn require_same_cards() {
    LEADER.get().inspect(|leader| leader.lock().requires_same_cards = true);
}

/// Tells any followers to keep their ranks running through a SIGTERM of their own.
pub fn announce_drain() {
    LEADER.get().inspect(|leader| leader.broadcast(&LeaderMessage::Draining));
}

/// A program's processes on every machine must get the signal, to save their work together.
pub fn forward_signal(signal: i32) {
    if let Some(leader) = LEADER.get().filter(|it| it.hello.purpose == Purpose::Program) {
        leader.lock().is_ending = true;
        leader.broadcast(&LeaderMessage::Signal(signal));
    }
}

/// Tells any followers to exit, with this process's exit code and error if it has failed.
pub fn shut_down_followers(failure: Option<(u8, String)>) {
    let Some(leader) = LEADER.get() else { return };
    leader.lock().is_ending = true;
    leader.broadcast(&LeaderMessage::Shutdown(failure));
    let is_any_left =
        |state: &mut State| state.followers.values().any(|follower| follower.link.is_ok());
    drop(leader.changed.wait_timeout_while(leader.lock(), SHUTDOWN_TIMEOUT, is_any_left));
}
