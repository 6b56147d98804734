//! Which build this is, and where its rank is.

pub use crynux_protocol::BUILD;
