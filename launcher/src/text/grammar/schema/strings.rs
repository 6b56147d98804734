//! The keywords of strings: `format` and `pattern`.

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;

/// The formats that llguidance enforces. Any other is an annotation, as JSON Schema says.
pub const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// Patterns with a lookahead that libraries write, each with one that says the same without.
const WITHOUT_LOOKAHEAD: [(&str, &str); 2] = [
    // zod's email addresses.
    (
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        r"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$",
    ),
    // pydantic's decimals.
    (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", r"^[+-]?(\d+\.?\d*|\.\d+)$"),
];

/// The pattern as llguidance can run it, or why it cannot.
pub fn runnable_pattern(pattern: &str) -> Result<String, String> {
    let known = WITHOUT_LOOKAHEAD.iter().find(|(written, _)| *written == pattern);
    let pattern = known.map_or(pattern, |(_, plain)| plain).to_owned();
    // As llguidance reads it, with `\d` and `\w` for ASCII only.
    match RegexBuilder::new().mk(&RegexAst::SearchRegex(regex_to_lark(&pattern, "dw"))) {
        Ok(_) => Ok(pattern),
        Err(error) => {
            let message = error.to_string();
            let why = message.lines().last().unwrap_or_default().trim_start_matches("error: ");
            Err(format!("cannot be enforced: {}", String::from_iter(why.chars().take(200))))
        }
    }
}
