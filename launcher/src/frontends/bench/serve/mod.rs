//! A load generator for any running server with OpenAI's chat API.

mod calibration;
mod chats;
mod client;
mod error;
mod load;
mod report;
mod statistics;
mod stream;
mod text;
mod url;
mod words;

pub use chats::serve;
pub use client::ApiClient;
pub use error::ServeBenchError;
pub use load::Load;
pub use report::ServeReport;
pub use url::ApiUrl;
