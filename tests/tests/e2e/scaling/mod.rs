//! The benchmarks that show where the time goes, traces, and replicas.

mod collectives;
mod links;
mod replicas;
mod study;
pub mod trace;
