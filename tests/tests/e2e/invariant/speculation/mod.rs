//! Speculative decoding changes no answer, and a prediction head computes what it should.

mod equality;
mod head;
mod reports;
mod requests;
