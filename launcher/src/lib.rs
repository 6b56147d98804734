//! Turns a machine's identical GPUs into one inference engine.
//!
//! A task flows one way: front end → [`crynux`] task → [`models`] description → [`planner`] →
//! [`prompt`] tokens → a group of ranks → [`output`] text → result. This crate never links
//! libtorch and never opens a CUDA context.

pub mod crynux;

pub mod devices;

pub mod hub;

pub mod models;

pub mod output;

pub mod planner;

pub mod prompt;

pub mod text_file;

pub mod units;
