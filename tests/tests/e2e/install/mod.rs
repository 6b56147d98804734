//! Getting a rank and libtorch. `scripts/install-check` does it with real release builds.

mod checkout;
mod completions;
mod installed;
mod notices;
