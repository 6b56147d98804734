//! `verify`, and what puts the launcher into a Crynux node.

mod comparison;
mod hook;
