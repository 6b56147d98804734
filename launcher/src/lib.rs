//! Turns a machine's identical GPUs into one inference engine.
//!
//! A task flows one way: front end → [`crynux`] task → [`models`] description → [`planner`] →
//! [`prompt`] tokens → [`engine`] → [`output`] text → result. This crate never links libtorch and
//! never opens a CUDA context.

pub mod bench;
pub mod cli;
pub mod cluster;
pub mod crynux;
pub mod delegate;
pub mod devices;
pub mod diffusion;
pub mod digests;
pub mod doctor;
pub mod engine;
pub mod exec;
pub mod host;
pub mod http;
pub mod hub;
pub mod images;
pub mod install;
pub mod llm;
pub mod models;
pub mod node;
pub mod output;
pub mod painter;
pub mod planner;
pub mod prompt;
pub mod python_json;
pub mod serve;
pub mod status;
pub mod supervisor;
pub mod text_file;
pub mod units;
pub mod verify;
