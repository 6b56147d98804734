//! End-to-end tests through the real binaries, on CPU ranks. One test binary links quickest.

mod bad_input;
mod families;
mod gpus;
mod plan;
mod prompt;
mod splits;
mod stock_cases;
mod task_files;
