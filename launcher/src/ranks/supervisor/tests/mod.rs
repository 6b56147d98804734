//! The supervisor's tests, which run it against simulated ranks.

mod cards;
mod diagnosis;
mod pixels;
mod process;
mod properties;
mod restarts;
mod simulation;
