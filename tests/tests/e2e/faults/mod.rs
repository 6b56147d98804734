//! Faults through the real launcher. All but `changed_files`, `real_ranks` and `requests` use
//! stand-in ranks that misbehave on command.

mod cards;
pub mod changed_files;
mod links;
mod real_ranks;
mod recovery;
mod requests;
mod start_up;
mod tasks;
