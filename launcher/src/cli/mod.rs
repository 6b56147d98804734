//! The command line, with a file for each command. Results go to stdout, and all else to stderr.

mod app;
mod bench;
mod download;
mod exec;
mod exit;
mod gpus;
mod logging;
mod options;
mod plan;
mod run;
mod setup;
mod verify;

pub use app::main;
