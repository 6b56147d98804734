//! MXFP4 as gpt-oss is published.

use super::rules::{Rules, Target};
use super::{Container, Scheme, names};
use crate::models::fields::{Fields, Unsupported};

/// transformers converts only experts, whatever else the list leaves out.
pub fn read(settings: Fields) -> Result<Rules, Unsupported> {
    let mut rules = Rules::default();
    rules.skip(&names(settings, "modules_to_not_convert")?)?;
    rules.add(Target::Parts("experts".into()), Some(Scheme::mxfp4(Container::Blocks)))?;
    Ok(rules)
}
