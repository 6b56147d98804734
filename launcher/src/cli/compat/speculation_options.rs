//! The options of vLLM and llama.cpp that choose a source of drafts.

use crynux_protocol::draft::Speculation;
use serde_json::{Map, Value};

use crate::planner::PlanOptions;

const SOURCES: &str = "drafts come from look-up, the model's own prediction head, or --draft MODEL";

#[derive(clap::Args)]
pub struct SpeculationOptions {
    /// vLLM's JSON. Its draft model becomes --draft, and its other methods need no option (also -sc)
    #[arg(long, value_name = "JSON", value_parser = parse_config, hide_short_help = true)]
    speculative_config: Option<SpeculativeConfig>,

    /// llama.cpp's sources of drafts. none is --speculate off, and the others need no option
    #[arg(long, value_name = "TYPES", value_parser = parse_types, hide_short_help = true)]
    spec_type: Option<Speculation>,
}

#[derive(Clone)]
struct SpeculativeConfig {
    draft: Option<String>,
    ignored_keys: Vec<String>,
}

impl SpeculationOptions {
    /// Sets the options that these stand for.
    pub fn apply(&self, plan: &mut PlanOptions) {
        plan.speculate = self.spec_type.or(plan.speculate);
        let Some(SpeculativeConfig { draft, ignored_keys }) = &self.speculative_config else {
            return;
        };
        plan.draft.clone_from(draft);
        for key in ignored_keys {
            tracing::warn!("{key} of --speculative-config is ignored: drafts tune themselves");
        }
    }
}

fn parse_config(text: &str) -> Result<SpeculativeConfig, String> {
    let mut config: Map<String, Value> =
        serde_json::from_str(text).map_err(|error| format!("it must be a JSON object: {error}"))?;
    config.retain(|_, value| !value.is_null());
    let mut take = |key: &str| match config.remove(key) {
        Some(Value::String(text)) => Ok(Some(text)),
        Some(_) => Err(format!("its {key} must be a string")),
        None => Ok(None),
    };
    let (method, model) = (take("method")?, take("model")?);
    let is_built_in = |method: &str| {
        matches!(method, "ngram" | "[ngram]" | "ngram_gpu" | "suffix" | "mtp")
            || method.ends_with("_mtp")
    };
    let draft = match (method.as_deref(), model) {
        (Some(method), _) if is_built_in(method) => None,
        (None | Some("draft_model"), Some(model)) => Some(model).filter(|it| !is_built_in(it)),
        (None | Some("draft_model"), None) => return Err("it names no model".into()),
        (Some(method), _) => {
            return Err(format!("the method {method} is not supported; {SOURCES}"));
        }
    };
    if draft.is_some() && config.contains_key("revision") {
        return Err("its revision is not supported; give as its model the folder that \
                    `crynux-launch download M --revision REV` prints"
            .into());
    }
    Ok(SpeculativeConfig { draft, ignored_keys: config.into_iter().map(|(key, _)| key).collect() })
}

fn parse_types(list: &str) -> Result<Speculation, String> {
    let is_supported = |name: &&str| {
        matches!(*name, "none" | "draft-simple" | "draft-mtp") || name.starts_with("ngram-")
    };
    match list.split(',').find(|name| !is_supported(name)) {
        Some(name) => Err(format!("{name} is not supported; {SOURCES}")),
        None if list == "none" => Ok(Speculation::Off),
        None => Ok(Speculation::Auto),
    }
}
