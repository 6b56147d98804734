//! Parses gpt-oss's harmony format, in which a reply is a series of messages. Each has a header
//! with a channel, and a call's also has a recipient.
//!
//! `splitter` finds the messages, `header` says what each is, and `parser` makes them into deltas.

mod header;
mod parser;
mod splitter;

pub(super) use parser::ChannelParser;
