//! The command line, with a file for each command. Results go to stdout, and all else to stderr.

mod answer_options;
mod app;
mod bench;
mod chat;
mod compat;
mod completions;
mod coordinator;
mod doctor;
mod download;
mod examples;
mod exec;
mod exit;
mod gpus;
mod image;
mod log_file;
mod logging;
mod node;
mod options;
mod plan;
mod printable;
mod progress;
mod run;
mod serve;
mod setup;
mod stdin;
mod verify;

pub use app::main;
