//! Faults through the real launcher. All but `requests` use stand-in ranks that misbehave on cue.

mod cards;
mod links;
mod recovery;
mod requests;
mod rig;
mod start_up;
mod tasks;
