//! The same bits as transformers: libtorch's kernels, in its order and its shapes.
//!
//! libtorch picks a kernel, and so an order of summing, by shape and stride. Nothing here may be
//! regrouped because it is equal on paper: the parity tests are the judge.

mod attention;
mod beams;
mod branches;
mod delta_rule;
mod experts;
mod fused;
mod fused_check;
mod graphs;
mod heads;
mod images;
mod layer;
mod linear;
mod mlp;
mod model;
mod pass;
mod products;
mod rotary;
mod sampler;
mod stage;
mod states;

pub use model::Reference;
