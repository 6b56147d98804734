//! A model as the engine takes it: described, planned and checked.

use std::collections::HashSet;
use std::sync::Arc;

use crynux_protocol::description::{DType, Description, RopeScaling};
use crynux_protocol::diffusion::Pipeline;
use crynux_protocol::draft::Drafter;
use crynux_protocol::job::Job;
use crynux_protocol::plan::{Numerics, Plan};
use crynux_protocol::weights::Weights;

use super::kv_cache::KvCacheBudget;
use super::{EngineError, Finish, PlannedModel};
use crate::devices::Machine;
use crate::planner::{self, DraftsReport, PlanError, PlanOptions};
use crate::ranks::supervisor::{Deployment, ModelKind};

/// The most tokens, over all beams, that libtorch's `multinomial` draws from.
const MAX_MULTINOMIAL_CATEGORIES: usize = 1 << 24;

/// What set a job's `max_new_tokens`.
#[derive(Clone, Copy)]
pub enum LengthLimit {
    Request,
    Context,
    Cache { rows: usize, tokens: usize },
}

impl LengthLimit {
    /// How a task ends that reaches the limit.
    pub fn finish(self) -> Result<Finish, EngineError> {
        match self {
            Self::Request => Ok(Finish::MaxNewTokens),
            Self::Context => Ok(Finish::Context),
            // A larger cache would give a longer answer, so this one must not pass for it.
            Self::Cache { rows, tokens } => Err(EngineError::CacheFull { rows, tokens }),
        }
    }
}

#[derive(Debug)]
pub struct Model<D = Description> {
    description: D,
    planned: Arc<PlannedModel>,
}

impl<D> Model<D> {
    fn from_deployment(description: D, deployment: Deployment, options: &PlanOptions) -> Arc<Self> {
        let planned = PlannedModel { deployment: Arc::new(deployment), options: options.clone() };
        Arc::new(Self { description, planned: Arc::new(planned) })
    }

    pub fn description(&self) -> &D {
        &self.description
    }

    pub fn weights(&self) -> &Weights {
        &self.planned.deployment.weights
    }

    pub fn plan(&self) -> &Plan {
        &self.planned.deployment.plan
    }

    /// Logs where drafts come from, if the ranks have a drafter.
    pub fn log_drafter(&self) {
        if let Some(drafter) = &self.planned.deployment.drafter
            && let Some(drafts) = DraftsReport::new(self.plan(), Some(&drafter.description))
        {
            tracing::info!("drafts: {drafts}");
        }
    }

    /// The engine identifies a model by this pointer.
    pub fn planned(&self) -> &Arc<PlannedModel> {
        &self.planned
    }
}

impl<D: Clone> Model<D> {
    /// This model under another plan that [has its results](PlannedModel::has_results_of).
    pub fn planned_as(&self, planned: &Arc<PlannedModel>) -> Arc<Self> {
        Arc::new(Self { description: self.description.clone(), planned: planned.clone() })
    }
}

impl Model<()> {
    /// An empty model on every slot, for a group that only measures its links.
    pub fn links_only(machine: &Machine, numerics: Numerics) -> Arc<Self> {
        let (kind, plan) = (ModelKind::Nothing, planner::plan_links(machine, numerics));
        let deployment = Deployment { kind, weights: Weights::Random, plan, drafter: None };
        Self::from_deployment((), deployment, &PlanOptions::default())
    }
}

impl Model<Pipeline> {
    /// `pixels` is the size of the largest image to budget memory for.
    pub fn of_pipeline(
        pipeline: Pipeline,
        weights: Weights,
        dtype: DType,
        pixels: usize,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Arc<Self>, PlanError> {
        let plan = planner::plan_pipeline(&pipeline, dtype, pixels, machine, options)?;
        let kind = ModelKind::Pipeline(pipeline.clone().into());
        Ok(Self::from_deployment(
            pipeline,
            Deployment { kind, weights, plan, drafter: None },
            options,
        ))
    }
}

impl Model {
    pub fn new(
        description: Description,
        weights: Weights,
        dtype: DType,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Arc<Self>, PlanError> {
        Self::with_drafter(description, weights, None, dtype, machine, options)
    }

    /// A model and its drafter with random weights, for benchmarks.
    pub fn random(
        description: Description,
        drafter: Option<Description>,
        dtype: DType,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Arc<Self>, PlanError> {
        let drafter = drafter.map(|description| Drafter { description, weights: Weights::Random });
        Self::with_drafter(description, Weights::Random, drafter, dtype, machine, options)
    }

    /// See [`planner::plan_with_drafter`].
    pub fn with_drafter(
        description: Description,
        weights: Weights,
        drafter: Option<Drafter>,
        dtype: DType,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Arc<Self>, PlanError> {
        let offered = drafter.as_ref().map(|drafter| &drafter.description);
        let plan = planner::plan_with_drafter(&description, offered, dtype, machine, options)?;
        let kind = ModelKind::Decoder(description.clone().into());
        let drafter = drafter.filter(|_| plan.drafter_kind().is_some());
        Ok(Self::from_deployment(description, Deployment { kind, weights, plan, drafter }, options))
    }

    /// The first rank of an `invariant` tensor-parallel plan alone, to time it without its peers.
    pub fn first_shard(&self) -> Arc<Self> {
        let mut deployment = (*self.planned.deployment).clone();
        deployment.plan.ranks.truncate(1);
        Self::from_deployment(self.description.clone(), deployment, &self.planned.options)
    }

    /// How many of the job's new tokens the plan has room for.
    pub fn room_for(&self, job: &Job) -> usize {
        let mut job = job.without_pixels();
        self.validate_and_truncate(&mut job).map_or(0, |_| job.max_new_tokens)
    }

    /// Rejects a job that the ranks cannot run, and lowers `max_new_tokens` to what fits.
    pub(super) fn validate_and_truncate(&self, job: &mut Job) -> Result<LengthLimit, EngineError> {
        let (vocab, tokens) = (self.description().vocab, job.prompt.len());
        let context = self.plan().context;
        let padding = job.feeds_padding().then_some(&job.pad_token);
        if let Some(&token) = job.prompt.iter().chain(padding).find(|&&id| id as usize >= vocab) {
            return Err(EngineError::UnknownToken { token, vocab });
        }
        if tokens == 0 {
            return Err(EngineError::EmptyPrompt);
        }
        if job.rows == 0 || job.max_new_tokens == 0 {
            return Err(EngineError::NothingToGenerate);
        }
        check_logit_bias(job, vocab)?;
        if let (Some(vision), Some(images)) = (&self.description().vision, &job.images) {
            vision.image_token_positions(&job.prompt, &images.pictures)?;
        }
        if job.sampling.beams.is_some() {
            if !self.plan().numerics.matches_transformers() {
                return Err(EngineError::InvariantBeams);
            }
            let categories = job.sampling.draw.map_or(0, |_| job.rows.saturating_mul(vocab));
            if job.min_tokens_to_keep() > vocab || categories > MAX_MULTINOMIAL_CATEGORIES {
                return Err(EngineError::TooManyBeams { beams: job.rows, vocab });
            }
        }
        if tokens > context {
            return Err(EngineError::PromptTooLong { tokens, context });
        }
        let context = context.min(self.choose_rope_scaling(job).unwrap_or(context));
        let max_length = KvCacheBudget::from(self.plan()).max_sequence_length(job, context)?;
        let room = max_length - tokens + 1;
        if job.max_new_tokens <= room {
            return Ok(LengthLimit::Request);
        }
        job.max_new_tokens = room;
        Ok(match max_length < context {
            true => LengthLimit::Cache { rows: job.rows, tokens: room },
            false => LengthLimit::Context,
        })
    }

    /// Chooses LongRoPE's short or long factors, which the task keeps to its end. Returns the most
    /// positions that the task may reach, if the choice limits them.
    pub fn choose_rope_scaling(&self, job: &mut Job) -> Option<usize> {
        let RopeScaling::Long { original_positions, .. } =
            self.description().ropes.first()?.scaling
        else {
            return None;
        };
        let max_position = match self.plan().numerics.matches_transformers() {
            // transformers switches factors in the middle of a generation; ours ends there.
            true => job.prompt.len(),
            false => job.cached_positions(),
        };
        job.uses_long_rope = max_position > original_positions;
        (!job.uses_long_rope).then_some(original_positions)
    }
}

fn check_logit_bias(job: &Job, vocab: usize) -> Result<(), EngineError> {
    let bias = &job.sampling.offsets.bias;
    if let Some(&(token, _)) = bias.iter().find(|&&(token, _)| token as usize >= vocab) {
        return Err(EngineError::UnknownBiasToken { token, vocab });
    }
    let too_early = job.eos_tokens.iter().filter(|_| job.sampling.rules.min_length > 0);
    let banned = job.sampling.banned_tokens().chain(too_early.copied());
    let banned = banned.filter(|&token| (token as usize) < vocab);
    match !bias.is_empty() && HashSet::<_>::from_iter(banned).len() == vocab {
        true => Err(EngineError::AllTokensBanned),
        false => Ok(()),
    }
}
