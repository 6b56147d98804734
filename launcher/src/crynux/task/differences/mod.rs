//! Where the stock worker is known to give different results from ours.

#[cfg(test)]
mod tests;
mod towers;

use crynux_protocol::job::{Job, Sampling};
use crynux_protocol::plan::Transformers;

use super::generation::sampling_params;
use super::{Executor, LlmTask, StockLlm, images_differ_from_stock};
use crate::crynux::release::Stopping;
use crate::text::generation::build_job;

/// libtorch shares a longer sum among its threads.
const MAX_SERIAL_SUM: usize = 32_768;

impl StockLlm {
    /// Why a task that we can run would not get the stock worker's bytes, if that is known.
    /// It costs no more than reading the model's tokenizer once, and the images' headers.
    pub fn differs_from_stock(&self, task: &LlmTask) -> Option<&'static str> {
        self.other_bytes(task).or_else(|| self.stock_failure(task))
    }

    /// The reason of [`Self::differs_from_stock`], if it is only that the stock worker fails, and so
    /// has no bytes to differ from.
    pub fn beyond_stock(&self, task: &LlmTask) -> Option<&'static str> {
        self.stock_failure(task).filter(|_| self.other_bytes(task).is_none())
    }

    fn stock_failure(&self, task: &LlmTask) -> Option<&'static str> {
        if self.stock_splits_quantized {
            return Some(
                "the stock worker fails on a quantised task under tensor parallel; this one runs \
                 as a device map",
            );
        }
        let (requested, why) = match task.release.stopping {
            Stopping::TokenizerEos => (
                task.generation_config.stop_strings.as_deref(),
                "the stock worker fails on stop_strings",
            ),
            // It takes them out of the settings, and transformers then puts the model's back.
            Stopping::AnyEosOrString => {
                (None, "the stock worker fails on a model that has stop_strings of its own")
            }
        };
        (self.generation_defaults().ok()?.stop_strings(requested) != Ok(None)).then_some(why)
    }

    fn other_bytes(&self, task: &LlmTask) -> Option<&'static str> {
        let (llm, defaults) = (&self.base, self.generation_defaults().ok()?);
        if !llm.model.plan().numerics.matches_transformers() {
            return Some("invariant numerics round differently from the stock worker");
        }
        if llm.has_remote_code {
            return Some("the stock worker runs the model's own Python code");
        }
        if llm.is_quantized {
            return Some("the stock worker runs a quantised checkpoint with kernels of its own");
        }
        if llm.missing_tower.is_some() && task.quantization.is_some() {
            return Some("the stock worker has no weights to quantise for the missing tower");
        }
        if task.has_custom_template() {
            return Some(
                "a task's own template may render differently from the stock worker's Jinja",
            );
        }
        if let Some(why) = images_differ_from_stock(task) {
            return Some(why);
        }
        if let (Executor::Classic, Some(why)) = (self.executor(), llm.compat.differs_on_device_map)
            && !task.has_images()
        {
            return Some(why);
        }
        let do_sample = defaults.resolve(task.generation_config.do_sample, "do_sample");
        if llm.missing_tower.is_some() && do_sample == Ok(Some(true)) {
            return Some("the stock worker spends the task's random draws on the missing tower");
        }
        if llm.model.description().has_experts() && !llm.is_on_gpus && stops_rows_separately(task) {
            return Some(
                "on the CPU, experts round differently once the stock worker pads a sequence that \
                 has met a stop string",
            );
        }
        // A one-token prompt brings out every token rule.
        let job =
            build_job(&sampling_params(task, defaults).ok()?, defaults, vec![0], None).ok()?;
        self.settings_differ(task, &job)
            .or_else(|| self.tower_differs(task, &job))
            .or_else(|| self.tied_head_differs(task, &job))
    }

    fn settings_differ(&self, task: &LlmTask, job: &Job) -> Option<&'static str> {
        let Sampling { draw, rules, .. } = &job.sampling;
        let is_typical = draw.is_some_and(|filters| filters.typical_p.is_some());
        let is_long_sum = self.base.model.description().vocab >= MAX_SERIAL_SUM;
        if is_typical && is_long_sum && self.samples_on_host(task) {
            return Some("the stock worker's typical_p depends on its number of CPU threads");
        }
        if task.release.transformers != Transformers::V5_19 {
            let why = "transformers 5.14 ignores some of the model's settings";
            return self.base.model.description().needs_transformers_5_19.then_some(why);
        }
        if self.base.compat.mixes_up_repeated_images && task.has_images() && job.rows > 1 {
            return Some(
                "with several sequences or beams, the stock worker mixes up image patches",
            );
        }
        let is_suppressed = |token| rules.suppressed.contains(token);
        let fails = rules.forced.iter().any(|(_, tokens)| tokens.iter().all(is_suppressed));
        fails.then_some("the stock worker fails on a token that is forced and suppressed")
    }

    fn tied_head_differs(&self, task: &LlmTask, job: &Job) -> Option<&'static str> {
        if self.executor() != Executor::TensorParallel {
            return None;
        }
        let model = self.base.model.description();
        let splits_embedding = task.release.transformers.splits_embedding(model);
        if splits_embedding && !model.head_in_tp_plan {
            return Some(
                "with a vision model's tied head under tensor parallel, the stock worker fails; \
                 --mode device-map runs it",
            );
        }
        let copies_head = model.tied_head && model.head_in_tp_plan && !splits_embedding;
        (copies_head && job.sampling != Sampling::default()).then_some(
            "with a tied head under tensor parallel, the stock worker fails or gives different results \
             for anything but plain greedy; --mode device-map matches it",
        )
    }
}

/// Whether stock may feed a row its pad token where we go on with the row's own tokens.
fn stops_rows_separately(task: &LlmTask) -> bool {
    let config = &task.generation_config;
    task.release.stopping == Stopping::AnyEosOrString
        && config.num_return_sequences > Some(1)
        && config.stop_strings.iter().flatten().any(|string| !string.is_empty())
}
