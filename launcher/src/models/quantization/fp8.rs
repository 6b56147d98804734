//! transformers' own FP8 methods.

use super::rules::{Class, Rules, Target};
use super::{ADVICE, Scheme, names, scheme};
use crate::models::fields::{Fields, Unsupported};

pub fn read(settings: Fields) -> Result<Rules, Unsupported> {
    if settings.optional_text("fmt")?.is_some_and(|name| !name.contains("e4m3")) {
        return Err(settings.unsupported("fmt", format!("FP8 weights must be e4m3; {ADVICE}")));
    }
    let key = "weight_block_size";
    let mut rules = with_scheme(settings, Scheme::fp8(scheme::block(settings, key)?))?;
    if !settings.has(key) {
        // vLLM then expects one scale, and transformers these blocks. The tensors will tell.
        rules.add(Target::Class(Class::Linear), Some(Scheme::fp8(Some([128, 128]))))?;
    }
    Ok(rules)
}

pub fn read_fbgemm(settings: Fields) -> Result<Rules, Unsupported> {
    with_scheme(settings, Scheme::fp8(None))
}

fn with_scheme(settings: Fields, scheme: Scheme) -> Result<Rules, Unsupported> {
    let mut rules = Rules::default();
    rules.skip(&names(settings, "modules_to_not_convert")?)?;
    rules.skip(&names(settings, "ignored_layers")?)?;
    rules.add(Target::Class(Class::Linear), Some(scheme))?;
    Ok(rules)
}
