//! `bench collectives`: checks and times each collective.

mod run;

pub use run::run;
