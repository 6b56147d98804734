//! Decides which rank holds what: a pure function of the model, the machine and the options.
//!
//! The mode and world size come first (`parallelism`), from the model's sizes alone, because they
//! may change results. They determine each rank's shard of a layer (`sharding`). The memory model
//! (`cost`) then settles the context (`context`), the stages (`placement`) and the cache
//! (`cache`), or explains why the model does not fit (`insufficient_memory`). Where both modes
//! give the same results, the speed of the `links` and each rank's `work` choose between them.
//! `speculation` then plans again with what drafts take, as far as that fits. A model that
//! does not fit is planned again with `host_experts`.

mod cache;
mod context;
mod cost;
mod drafts_report;
mod fingerprint;
mod host_experts;
mod host_experts_report;
mod image_pipeline;
mod insufficient_memory;
mod links;
mod options;
mod parallelism;
mod placement;
mod plan;
mod precision;
mod quantization_report;
mod report;
mod sharding;
mod speculation;
mod work;

pub use drafts_report::DraftsReport;
pub use host_experts_report::HostExpertsReport;
pub use image_pipeline::plan_pipeline;
pub use insufficient_memory::{InsufficientMemory, LowerPrecision, Suggestion};
pub use links::{Traffic, assumed_link_speed};
pub use options::{ModeChoice, PlanOptions, TpFallback, numerics_by_name};
pub use parallelism::calls_for_tensor_parallel;
pub use plan::{PlanError, plan, plan_links, plan_with_drafter};
pub use precision::{PrecisionError, apply_precision, as_drafter};
pub use quantization_report::{FormatReport, QuantizationReport};
pub use report::{PagingReport, PlanReport, RankReport};
pub use work::RankCost;

#[cfg(test)]
pub(crate) mod tests;
