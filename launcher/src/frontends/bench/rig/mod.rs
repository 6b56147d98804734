//! `bench report`: a machine's cards, links, digests and scaling, as Markdown to share.

mod benchmark;
mod markdown;
mod redaction;
mod report;

pub use benchmark::RigBenchmark;
pub use report::RigReport;
