//! The first machine: it gathers the others, and notices when one is lost or back.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use crynux_protocol::message::Device;

use super::handshake::Side;
use super::pending_connections::Strangers;
use super::wire::{self, Reader, Sender, WireError, Writer};
use super::{
    ClusterError, ClusterSlots, FollowerMessage, Hello, LeaderMessage, Place, Purpose, admission,
};
use crate::devices::Slot;

/// Connections beyond one a machine, which have yet to prove the secret.
const MAX_STRANGERS: usize = 64;
/// For the followers to end their ranks.
const FAREWELL: Duration = Duration::from_millis(900);

/// A process leads once, and must tell its followers however it ends.
static LEADER: OnceLock<Arc<Leader>> = OnceLock::new();

pub struct Leader {
    place: Place,
    hello: Hello,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By machine number.
    seats: BTreeMap<usize, Seat>,
    connections: u64,
    is_formed: bool,
    is_ending: bool,
    /// Whether a machine must come back with the cards that it had.
    are_cards_fixed: bool,
    /// Of a machine that knew the secret, before the group had formed.
    refusal: Option<String>,
    listener: Option<Box<dyn Fn(usize, FollowerEvent) + Send>>,
}

struct Seat {
    hello: Hello,
    connection: u64,
    /// Or why it is lost.
    link: Result<Sender, String>,
}

/// A follower, as it was when it last came.
#[derive(Clone)]
pub struct Member {
    pub name: String,
    pub slots: Range<usize>,
    pub devices: Vec<Device>,
    /// Or why it is lost.
    pub link: Result<Sender, String>,
}

pub enum FollowerEvent {
    FollowerMessage(FollowerMessage),
    /// It is lost, or back.
    Changed(Member),
}

impl Leader {
    /// Blocks until every machine is there.
    pub fn gather(place: &Place, hello: Hello) -> Result<Arc<Self>, ClusterError> {
        let address = place.rendezvous.to_string();
        let listener = listen(place)
            .map_err(|cause| ClusterError::Listen { address: address.clone(), cause })?;
        let (state, changed) = Default::default();
        let leader = Arc::new(Self { place: place.clone(), hello, state, changed });
        let _ = LEADER.set(leader.clone());
        let acceptor = leader.clone();
        std::thread::spawn(move || acceptor.accept_all(&listener));
        tracing::info!("waiting on {address} until {} machines are here", place.machines);

        let missing = |state: &State| -> Vec<String> {
            let is_here =
                |number: &usize| state.seats.get(number).is_some_and(|it| it.link.is_ok());
            (1..place.machines).filter(|it| !is_here(it)).map(|it| it.to_string()).collect()
        };
        let is_waiting = |state: &mut State| state.refusal.is_none() && !missing(state).is_empty();
        let waited = leader.changed.wait_timeout_while(leader.lock(), place.patience, is_waiting);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if let Some(refusal) = state.refusal.take() {
            return Err(ClusterError::Refused(refusal));
        }
        if let numbers @ [_, ..] = &missing(&state)[..] {
            let numbers = numbers.join(", ");
            let late = format!("no machine with --node-rank {numbers} has come to {address}");
            return Err(ClusterError::Late(late));
        }
        state.is_formed = true;
        state.seats.keys().for_each(|&number| leader.begin(&state, number));
        drop(state);
        Ok(leader)
    }

    pub fn place(&self) -> &Place {
        &self.place
    }

    pub fn roster(&self) -> ClusterSlots {
        self.roster_for(&self.lock(), 0)
    }

    /// The followers by number. `listener` hears all that happens to them from now on, in place
    /// of any earlier one, and must not block.
    pub fn listen(
        &self,
        listener: impl Fn(usize, FollowerEvent) + Send + 'static,
    ) -> BTreeMap<usize, Member> {
        let mut state = self.lock();
        state.listener = Some(Box::new(listener));
        state.seats.keys().map(|&number| (number, self.member(&state, number))).collect()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn hellos<'a>(&'a self, state: &'a State) -> impl Iterator<Item = &'a Hello> + Clone {
        [&self.hello].into_iter().chain(state.seats.values().map(|seat| &seat.hello))
    }

    fn roster_for(&self, state: &State, number: usize) -> ClusterSlots {
        let hellos = self.hellos(state);
        let slots_before = |number| hellos.clone().take(number).map(|it| it.slots.len()).sum();
        // Launchers that share a card have each counted all of its memory.
        let share = |slot: &Slot| {
            let has_it = |hello: &&Hello| hello.slots.iter().any(|it| it.device == slot.device);
            let free_bytes = slot.free_bytes / hellos.clone().filter(has_it).count() as u64;
            Slot { free_bytes, ..slot.clone() }
        };
        ClusterSlots {
            slots: hellos.clone().flat_map(|hello| &hello.slots).map(share).collect(),
            own: slots_before(number)..slots_before(number + 1),
            models: self.hello.models.clone(),
            is_networked: !self.place.rendezvous.is_loopback(),
        }
    }

    fn member(&self, state: &State, number: usize) -> Member {
        let Seat { hello, link, .. } = &state.seats[&number];
        Member {
            name: hello.name(),
            slots: self.roster_for(state, number).own,
            devices: hello.slots.iter().map(|slot| slot.device.clone()).collect(),
            link: link.clone(),
        }
    }

    fn begin(&self, state: &State, number: usize) {
        let link = state.seats[&number].link.iter();
        link.for_each(|link| link.send(&LeaderMessage::Begin(self.roster_for(state, number))));
    }

    fn announce(&self, state: &State, number: usize) {
        if let Some(listener) = state.listener.as_ref().filter(|_| !state.is_ending) {
            listener(number, FollowerEvent::Changed(self.member(state, number)));
        }
        self.changed.notify_all();
    }

    fn accept_all(self: Arc<Self>, listener: &TcpListener) {
        let strangers = Arc::new(Strangers::new(self.place.machines + MAX_STRANGERS));
        loop {
            let Ok((stream, peer)) = listener.accept() else {
                std::thread::sleep(Duration::from_millis(100));
                continue;
            };
            let (leader, strangers, stream) = (self.clone(), strangers.clone(), Arc::new(stream));
            strangers.add(&stream);
            std::thread::spawn(move || match leader.attend(stream, &strangers) {
                // A probe of the port says nothing, and is no news.
                Ok(()) | Err(WireError::Closed) => {}
                Err(error) => tracing::warn!("refused {}: {error}", peer.ip().to_canonical()),
            });
        }
    }

    /// One connection's whole life.
    fn attend(&self, stream: Arc<TcpStream>, strangers: &Strangers) -> Result<(), WireError> {
        let opened = wire::open(stream.clone(), Side::Leader, &self.place.key)
            .and_then(|(writer, mut reader)| Ok((reader.read()?, writer, reader)));
        strangers.remove(&stream);
        let (greeting, writer, reader) = opened?;
        if let Some((number, connection)) = self.seat(&greeting, writer)? {
            self.relay(number, connection, reader);
        }
        Ok(())
    }

    fn seat(&self, greeting: &[u8], mut writer: Writer) -> Result<Option<(usize, u64)>, WireError> {
        let mut state = self.lock();
        let verdict = admission::read_hello(greeting, &self.hello).and_then(|hello| {
            let others: Vec<_> = self.hellos(&state).collect();
            admission::check(&hello, &others, state.is_formed)?;
            if state.are_cards_fixed {
                admission::check_cards(&hello, &others)?;
            }
            Ok(hello)
        });
        writer.write(&serde_json::to_vec(&verdict.as_ref().map(drop)).map_err(io::Error::from)?)?;
        let hello = match verdict {
            Ok(hello) => hello,
            Err(why) if state.is_formed => {
                tracing::warn!("{why}");
                return Ok(None);
            }
            Err(why) => {
                state.refusal = Some(why);
                self.changed.notify_all();
                return Ok(None);
            }
        };
        let (number, name) = (hello.number, hello.name());
        // A machine that has restarted may be back before its old connection has fallen silent.
        if let Some(Seat { link: Ok(old), connection, .. }) = state.seats.get(&number) {
            old.send(&LeaderMessage::Replaced);
            let connection = *connection;
            self.lose(&mut state, number, connection, "another launcher has taken its number");
        }
        state.connections += 1;
        let connection = state.connections;
        state.seats.insert(number, Seat { hello, connection, link: Ok(writer.detach()) });
        tracing::info!("{name} {}", if state.is_formed { "is back" } else { "is here" });
        if state.is_formed {
            self.begin(&state, number);
        }
        self.announce(&state, number);
        Ok(Some((number, connection)))
    }

    fn relay(&self, number: usize, connection: u64, mut reader: Reader) {
        loop {
            let news = reader.receive();
            let mut state = self.lock();
            let is_current = state.seats[&number].connection == connection;
            match (news, &state.listener) {
                (Ok(news), Some(listener)) if is_current => {
                    listener(number, FollowerEvent::FollowerMessage(news))
                }
                (Ok(_), _) => {}
                (Err(why), _) => {
                    return self.lose(&mut state, number, connection, &why.to_string());
                }
            }
        }
    }

    fn lose(&self, state: &mut State, number: usize, connection: u64, why: &str) {
        // Once there is a group, whoever listens says what the loss means for it.
        let is_news = !state.is_formed && !state.is_ending;
        if let Some(seat) = state.seats.get_mut(&number).filter(|it| it.connection == connection) {
            let text = format!("{} is lost: {why}", seat.hello.name());
            if is_news {
                tracing::warn!("{text}");
            }
            seat.link = Err(text);
            self.announce(state, number);
        }
    }

    fn tell_all(&self, order: &LeaderMessage) {
        self.lock().seats.values().flat_map(|seat| &seat.link).for_each(|link| link.send(order));
    }
}

fn listen(place: &Place) -> io::Result<TcpListener> {
    let addresses = place.rendezvous.listening_addresses().into_iter();
    let addresses: Vec<_> =
        addresses.map(|ip| SocketAddr::new(ip, place.rendezvous.port)).collect();
    TcpListener::bind(&addresses[..])
}

/// From now on, refuses a machine that comes back with other cards.
pub(super) fn fix_cards() {
    LEADER.get().inspect(|leader| leader.lock().are_cards_fixed = true);
}

/// Has any followers keep their ranks through a SIGTERM of their own.
pub fn announce_drain() {
    LEADER.get().inspect(|leader| leader.tell_all(&LeaderMessage::Draining));
}

/// A program's processes on every machine must get the signal, to save their work together.
pub fn pass_on(signal: i32) {
    if let Some(leader) = LEADER.get().filter(|it| it.hello.purpose == Purpose::Program) {
        leader.lock().is_ending = true;
        leader.tell_all(&LeaderMessage::Signal(signal));
    }
}

/// Lets any followers go, with this process's exit code and error if it has failed.
pub fn dismiss(failure: Option<(u8, String)>) {
    let Some(leader) = LEADER.get() else { return };
    leader.lock().is_ending = true;
    leader.tell_all(&LeaderMessage::Dismiss(failure));
    let is_any_left = |state: &mut State| state.seats.values().any(|seat| seat.link.is_ok());
    drop(leader.changed.wait_timeout_while(leader.lock(), FAREWELL, is_any_left));
}
