//! A task's `generation_config` as sampling parameters, and what only the stock worker's bytes
//! need.

use serde_json::json;

use super::{GenerationConfig, LlmTask, TaskError};
use crate::text::generation::{GenerationDefaults, SamplingParams};

/// Refuses what the stock worker would compute in a way that we do not match.
pub(super) fn sampling_params(
    task: &LlmTask,
    defaults: &GenerationDefaults,
) -> Result<SamplingParams, TaskError> {
    if task.quantize_bits.is_some() {
        return Err(TaskError::unsupported("quantize_bits"));
    }
    // transformers cannot parse such a file, and silently goes on without it.
    if defaults.has_byte_order_mark() {
        return Err(TaskError::execution(
            "the model's generation_config.json has a byte-order mark, so the stock worker would \
             ignore its settings; save it as plain UTF-8",
        ));
    }
    // These choose how transformers computes and not what, so only its exact bytes depend on them.
    defaults.allow_only(&[
        ("assistant_early_exit", json!([])),
        ("cache_implementation", json!(["dynamic", "hybrid"])),
        ("output_attentions", json!([false])),
        ("prefill_chunk_size", json!([])),
        ("prompt_lookup_num_tokens", json!([])),
        ("return_dict_in_generate", json!([false])),
        ("speculation_type", json!([])),
        ("use_cache", json!([true])),
        ("use_mtp", json!([false])),
    ])?;
    let seed = u32::try_from(task.seed).map_err(|_| {
        TaskError::execution(format_args!("seed must be from 0 to {}, not {}", u32::MAX, task.seed))
    })?;
    let GenerationConfig {
        max_new_tokens,
        stop_strings: _,
        do_sample,
        num_beams,
        temperature,
        typical_p,
        top_k,
        top_p,
        min_p,
        repetition_penalty,
        num_return_sequences,
    } = task.generation_config;
    #[allow(clippy::needless_update, reason = "an option that the stock schema lacks stays unset")]
    Ok(SamplingParams {
        max_new_tokens,
        num_return_sequences,
        num_beams,
        do_sample,
        seed: seed.into(),
        temperature,
        top_k,
        top_p,
        min_p,
        typical_p,
        repetition_penalty,
        ..SamplingParams::default()
    })
}
