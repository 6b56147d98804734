//! Which build this is, where its rank is, and how an installed launcher gets one.
//!
//! In a checkout the rank lies beside the launcher and names its libtorch. Otherwise `setup` puts
//! it in a cache folder of this build's own, beside a link to libtorch.

mod build;
mod paths;
mod rank;
mod sources;

pub use build::{Build, version};
pub use paths::{find_rank_program, rank_beside_launcher};
pub use rank::install_rank;

/// For when the rank or its libtorch is missing.
pub const REMEDY: &str = "run `crynux-launch setup` (in a checkout, `scripts/crynux-launch setup`)";
