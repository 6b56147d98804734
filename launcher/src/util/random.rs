//! Random numbers for ids and default seeds.

use std::hash::{BuildHasher, RandomState};

pub fn random_u64() -> u64 {
    RandomState::new().hash_one(())
}
