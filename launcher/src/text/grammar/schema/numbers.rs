//! The numbers in a schema: bounds and counts.

use serde_json::{Value, json};

/// llguidance holds numbers as floats, which have every integer up to this one.
const MAX_EXACT_INTEGER: i64 = (1 << 53) - 1;
/// llguidance nests a group for each decimal of a bound, and a regex can only be so deep.
const MIN_MAGNITUDE: f64 = 1e-30;

/// A bound that llguidance can enforce, which may be narrower than `value`, or why there is none.
pub fn bound(keyword: &str, value: &Value) -> Result<Value, &'static str> {
    // Draft 4 makes a bound exclusive with a flag.
    if value.is_boolean() && keyword.starts_with("exclusive") {
        return Ok(value.clone());
    }
    let number = value.as_f64().ok_or("must be a number")?;
    let is_huge = is_inexact(value) || number.abs() > (MAX_EXACT_INTEGER + 1) as f64;
    let is_tiny = number != 0.0 && number.abs() < MIN_MAGNITUDE;
    let allows_zero = keyword.ends_with("inimum") == (number < 0.0);
    Ok(match allows_zero {
        true if is_huge => json!(MAX_EXACT_INTEGER * number.signum() as i64),
        false if is_huge => return Err("allows only numbers beyond 2^53"),
        true if is_tiny => json!(0),
        false if is_tiny => json!(MIN_MAGNITUDE.copysign(number)),
        _ => value.clone(),
    })
}

/// JSON Schema takes 1.0 for an integer.
pub fn count(value: &Value) -> Option<u64> {
    let whole = value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0);
    value.as_u64().or(whole.map(|number| number as u64))
}

/// Whether it is an integer that a float would round.
pub fn is_inexact(value: &Value) -> bool {
    let magnitude = value.as_u64().or(value.as_i64().map(i64::unsigned_abs));
    magnitude > Some(MAX_EXACT_INTEGER as u64 + 1)
}
