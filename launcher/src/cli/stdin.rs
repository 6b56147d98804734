//! `-` for standard input.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::text::prompt::MAX_PROMPT_BYTES;
use crate::util::text_file;

pub fn is_stdin(value: impl AsRef<OsStr>) -> bool {
    value.as_ref() == "-"
}

/// Takes each option's name and value, and refuses more than one `-`.
pub fn check_one_reader<'a>(options: impl IntoIterator<Item = (&'a str, &'a OsStr)>) -> Result<()> {
    let mut readers = options.into_iter().filter(|(_, value)| is_stdin(value)).map(|it| it.0);
    if let (Some(first), Some(second)) = (readers.next(), readers.next()) {
        bail!("stdin can be read only once, and `{first} -` and `{second} -` both ask for it");
    }
    Ok(())
}

/// An option's text. From stdin it loses its final line breaks, as it does in `"$(cat)"`.
pub fn text_of(option: &str, value: &str) -> Result<String> {
    if !is_stdin(value) {
        return Ok(value.into());
    }
    let text = text_file::read_argument(Path::new(value), MAX_PROMPT_BYTES as u64)
        .with_context(|| format!("cannot read {option} from stdin"))?;
    Ok(text.trim_end_matches(['\r', '\n']).into())
}

/// An empty stdin is most likely a command that failed earlier in the pipeline.
pub fn prompt(value: &str) -> Result<String> {
    let text = text_of("--prompt", value)?;
    ensure!(
        !is_stdin(value) || !text.trim().is_empty(),
        "`--prompt -` reads stdin, which is empty"
    );
    Ok(text)
}
