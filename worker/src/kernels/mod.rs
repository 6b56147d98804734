//! Compiles our CUDA kernels at run time, and holds the headers that all of them include.

mod compile;
mod layout;
mod prefetch;
mod source;
#[cfg(test)]
pub mod test_support;

pub use compile::{AMPERE, Build};
pub use layout::{Field, Layout};
pub(crate) use layout::{kernel_enum, kernel_struct};
pub use prefetch::{PREFETCH_HEADER, Prefetch};
pub use source::Source;
pub(crate) use source::source;
