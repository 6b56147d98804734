mod attention;
mod math;
mod product;
mod sampler;
mod support;
mod threads;
