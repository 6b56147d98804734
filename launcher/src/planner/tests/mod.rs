//! The planner's tests.

mod budget;
mod drafters;
pub mod fixtures;
mod hardware;
mod host_experts;
mod precision;
mod properties;
mod real_models;
mod rules;
