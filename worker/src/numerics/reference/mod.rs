//! `reference` numerics: the same bits as transformers: libtorch's kernels, in its order and its
//! shapes.
//!
//! libtorch picks a kernel, and so an order of summing, by shape and stride. Nothing here may be
//! regrouped because it is equal on paper: the parity tests are the judge.

mod attention;
mod beams;
mod delta_rule;
mod expert_mlps;
mod experts;
mod fused;
mod fused_check;
mod graphs;
mod images;
mod kv_cache;
mod layer;
mod linear_attention;
mod mlp;
mod model;
mod parallel;
mod pass;
mod picture_mask;
mod recurrent_states;
mod rope;
mod router;
mod sampler;
mod side_streams;
mod stage;

pub use model::Reference;
