//! End-to-end tests through the real binaries, on CPU ranks. One test binary links quickest.

mod bad_input;
mod beams;
mod chaos;
mod chat_model;
mod ddp;
mod exec;
mod families;
mod faults;
mod gpus;
mod install;
mod invariant;
mod load;
mod neighbours;
mod node;
mod openai_client;
mod plan;
mod prompt;
mod schema;
mod serve;
mod signals;
mod splits;
mod status_page;
mod stock_cases;
mod task_files;
mod verify;
mod vision;
