//! Validates every name that becomes part of a path or a URL.

use super::HubError;

pub(super) fn check_repo_id(id: &str) -> Result<(), HubError> {
    if is_repo_id(id) { Ok(()) } else { Err(HubError::Malformed(id.chars().take(300).collect())) }
}

/// The hub's rule for `name` and `owner/name`.
fn is_repo_id(id: &str) -> bool {
    let is_part = |part: &str| {
        (1..=96).contains(&part.len())
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && part.trim_matches(['-', '.']) == part
    };
    id.splitn(2, '/').all(is_part)
        && !id.contains("--")
        && !id.contains("..")
        && !id.ends_with(".git")
}

/// Whether `name` stays below the folder that it is joined to.
pub(super) fn is_file_name(name: &str) -> bool {
    name.len() <= 1024
        && !name.contains(|c: char| c.is_control() || c == '\\')
        && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// Whether `text` is a SHA-1 or a SHA-256, as commits and blobs are named.
pub(super) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64)
        && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Percent-encodes a file name for a URL's path.
pub(super) fn url_path(name: &str) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'_' | b'.' | b'/' => char::from(byte).into(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    };
    name.bytes().map(escape).collect()
}
