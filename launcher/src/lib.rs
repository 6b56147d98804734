//! Turns a machine's identical GPUs into one inference engine.
//!
//! Each module uses only those that are declared after it. This crate never links libtorch and
//! never opens a CUDA context.

// The commands, and the front ends behind them.
pub mod cli;

pub mod frontends;

pub mod crynux;

pub mod web;

// From a request to a job, and from the job's output to text or images.
pub mod text;

pub mod imagegen;

// Running jobs.
pub mod engine;

pub mod ranks;

// What to run, and where.
pub mod planner;

pub mod models;

pub mod devices;

pub mod util;
