//! The thin layer between the pure supervisor and the machine: processes, links and signals.

mod address;
mod affinity;
mod child;
mod environment;
mod exit;
mod lines;
mod link;
mod os;
mod out_of_memory;
mod ranks;
mod signals;

pub use affinity::{allowed_cpus, pin_near, pinning};
pub use child::{Child, Output};
pub use environment::{Transport, identity, shared_memory_warning, withhold_secrets};
pub use exit::Exit;
pub use os::{descriptor_limit, free_bytes, return_freed_memory};
pub use ranks::{Host, HostEvent, Observation, Sighting};
pub use signals::{
    GRACE, SignalHooks, drain_on_sigterm, end_on, handle_signals, linger_on_sigterm,
};
