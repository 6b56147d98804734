//! What of a model is quantised, and how, as text and as JSON.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use crynux_protocol::description::{Codes, Description, Format, Offset};
use crynux_protocol::plan::{CacheDType, Plan};
use serde::Serialize;

use crate::util::units::Parameters;

/// Adds no key to a report where nothing is quantised.
#[derive(Clone, Debug, Default, Serialize)]
pub struct QuantizationReport {
    /// The format with the most parameters comes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub quantized: Vec<FormatReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv_cache: Option<CacheDType>,
}

#[derive(Clone, Debug, Serialize)]
pub struct FormatReport {
    pub format: String,
    pub parameters: u64,
    /// With the scales.
    pub bits_per_weight: f64,
}

impl QuantizationReport {
    pub fn new(model: &Description, plan: &Plan) -> Self {
        let mut totals = BTreeMap::<String, (u64, u64)>::new();
        for tensor in model.tensors() {
            let Some(format) = model.formats.get(tensor.id) else { continue };
            let (parameters, bytes) = totals.entry(name(format)).or_default();
            let depth = model.depth_of(&tensor);
            *parameters += tensor.elements();
            *bytes += format.bytes(tensor.elements() as usize / depth, depth);
        }
        let report = |(format, (parameters, bytes))| {
            let bits_per_weight = 8.0 * bytes as f64 / parameters as f64;
            FormatReport { format, parameters, bits_per_weight }
        };
        let mut quantized = Vec::from_iter(totals.into_iter().map(report));
        quantized.sort_by_key(|it| Reverse(it.parameters));
        let kv_cache = plan.paging.map(|it| it.dtype).filter(|&it| it != CacheDType::Model);
        Self { quantized, kv_cache }
    }
}

/// Such as `int4 in groups of 32 with minimums`.
fn name(format: Format) -> String {
    if format == Format::MXFP4 {
        return "mxfp4".into();
    }
    let codes = match format.codes {
        Codes::Integer { bits } => format!("int{bits}"),
        Codes::E4m3 => "fp8".into(),
        Codes::E2m1 => "fp4".into(),
        Codes::Iq4 => "iq4".into(),
    };
    let offsets = match format.offset() {
        Offset::None => "",
        Offset::ZeroPoint => " with zero points",
        Offset::Minimum => " with minimums",
    };
    match format.groups {
        Some(groups) => format!("{codes} in groups of {}{offsets}", groups.columns),
        None => format!("{codes} with a scale for each row"),
    }
}

/// A line for each format and one for the cache, each with its newline. The formatter's width is
/// that of the lines' label.
impl fmt::Display for QuantizationReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let weights = self.quantized.iter().map(|it| {
            let (parameters, bits) = (Parameters(it.parameters), it.bits_per_weight);
            format!("{parameters} as {}, {bits:.2} bits each", it.format)
        });
        let cache = self.kv_cache.map(|_| "the KV cache as fp8".into());
        let width = f.width().unwrap_or_default();
        for (index, line) in weights.chain(cache).enumerate() {
            writeln!(f, "{:width$} {line}", if index == 0 { "quantised" } else { "" })?;
        }
        Ok(())
    }
}
