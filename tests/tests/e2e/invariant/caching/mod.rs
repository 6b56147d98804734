//! No answer depends on chunks, a cache hit, an eviction, a preemption or a kill.

mod families;
pub mod jobs;
pub mod rig;
mod whole_pictures;
