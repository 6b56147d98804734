//! The planner's tests.

pub mod fixtures;
mod properties;
mod real_models;
mod rules;
