//! `--numerics invariant`: the same bits on any split and in any batch, and as close to the truth.

mod accuracy;
mod bench;
mod caching;
mod constrained;
mod families;
mod golden;
mod logits;
mod precision;
mod rig;
mod speculation;
mod splits;
