//! Files, processes and units. Nothing here knows of models or ranks.

pub mod atomic_file;
mod cache_dir;
pub mod cancel;
pub mod digests;
pub mod http_client;
pub mod os;
pub mod process;
pub mod python_json;
mod random;
pub mod search;
pub mod secrets;
pub mod surrogates;
pub mod table;
pub mod text_file;
pub mod units;

pub use cache_dir::cache_dir;
pub use random::random_u64;
