//! Image generation, on tiny random pipelines.

mod commands;
mod downloads;
mod node;
mod parity;
mod prompts;
pub mod rig;
mod schedulers;
mod serve;

use crynux_tests::Tiny;
use serde_json::Value;

fn fixtures() -> &'static Tiny {
    Tiny::made_by("diffusion")
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}
