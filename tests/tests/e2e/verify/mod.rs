//! `verify`, and what puts the launcher into a Crynux node.

mod cards;
mod comparison;
mod hook;
