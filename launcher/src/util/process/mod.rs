//! Child processes and signals.

mod child;
mod exit;
mod lines;
mod out_of_memory;
mod signals;

pub use child::{Child, Output};
pub use exit::Exit;
pub use signals::{
    GRACE, SignalHooks, drain_on_sigterm, end_on, handle_signals, intercept_sigint,
    linger_on_sigterm,
};
