//! A model as the engine takes it: described, planned and checked.

use std::sync::Arc;

use crynux_protocol::description::{DType, Description, RopeScaling};
use crynux_protocol::job::Job;
use crynux_protocol::plan::{Mode, Numerics, Plan};
use crynux_protocol::weights::Weights;

use super::{EngineError, Shape};
use crate::devices::Machine;
use crate::planner::{self, ModeChoice, PlanError, PlanOptions};
use crate::supervisor::Deployment;

/// The most tokens, over all beams, that libtorch's `multinomial` draws from.
const MAX_DRAWN_FROM: usize = 1 << 24;

#[derive(Debug)]
pub struct Model {
    deployment: Arc<Deployment>,
    options: PlanOptions,
}

impl Model {
    pub fn new(
        description: Description,
        weights: Weights,
        dtype: DType,
        machine: &Machine,
        options: &PlanOptions,
    ) -> Result<Arc<Self>, PlanError> {
        let plan = planner::plan(&description, dtype, machine, options)?;
        let deployment = Arc::new(Deployment { description, weights, plan });
        Ok(Arc::new(Self { deployment, options: options.clone() }))
    }

    /// Only the first rank of an `invariant` tensor-parallel plan, to time it without exchanges.
    pub fn first_shard(&self) -> Arc<Self> {
        let mut deployment = (*self.deployment).clone();
        deployment.plan.ranks.truncate(1);
        Arc::new(Self { deployment: Arc::new(deployment), options: self.options.clone() })
    }

    pub fn description(&self) -> &Description {
        &self.deployment.description
    }

    pub fn weights(&self) -> &Weights {
        &self.deployment.weights
    }

    pub fn plan(&self) -> &Plan {
        &self.deployment.plan
    }

    /// The model on the slots that are not lost, if that gives the same bytes. Otherwise, why not.
    pub(super) fn place(
        &self,
        machine: &Machine,
        is_lost: impl Fn(usize) -> bool,
    ) -> Result<Arc<Deployment>, String> {
        let first = self.plan();
        if !first.ranks.iter().any(|rank| is_lost(rank.slot)) {
            return Ok(self.deployment.clone());
        }
        let kept: Vec<usize> = (0..machine.slots.len()).filter(|&slot| !is_lost(slot)).collect();
        if kept.is_empty() {
            return Err("no other device is left".into());
        }
        let slots = kept.iter().map(|&slot| machine.slots[slot].clone()).collect();
        let mut options = self.options.clone();
        // Fewer cards may suddenly divide the heads, and tensor parallel would move the bits.
        if first.mode == Mode::DeviceMap {
            options.mode = ModeChoice::DeviceMap;
        } else if first.numerics == Numerics::Invariant {
            options.mode = ModeChoice::Auto;
        }
        let rest = Machine { slots, ..*machine };
        let mut plan = planner::plan(self.description(), first.dtype, &rest, &options)
            .map_err(|error| format!("the other devices cannot take over: {error}"))?;
        if plan.fingerprint != first.fingerprint {
            return Err("a plan for the other devices would give other bytes".into());
        }
        plan.ranks.iter_mut().for_each(|rank| rank.slot = kept[rank.slot]);
        Ok(Arc::new(Deployment { plan, ..(*self.deployment).clone() }))
    }

    /// Refuses what would trip a rank, and shortens the job to the context that there is.
    pub(super) fn fit(&self, job: &mut Job) -> Result<(), EngineError> {
        let (vocab, tokens) = (self.description().vocab, job.prompt.len());
        let Plan { context, token_capacity: capacity, .. } = *self.plan();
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
        if let (Some(vision), Some(images)) = (&self.description().vision, &job.images) {
            vision.places(&job.prompt, &images.pictures)?;
        }
        if job.sampling.beams.is_some() {
            if self.plan().numerics == Numerics::Invariant {
                return Err(EngineError::InvariantBeams);
            }
            let drawn_from = job.sampling.draw.map_or(0, |_| job.rows.saturating_mul(vocab));
            if job.fewest_choices() > vocab || drawn_from > MAX_DRAWN_FROM {
                return Err(EngineError::TooManyBeams { beams: job.rows, vocab });
            }
        }
        if tokens > context {
            return Err(EngineError::PromptTooLong { tokens, context });
        }
        let page = Shape::from(self.plan()).page_tokens();
        let room = context.min(capacity / job.rows / page * page);
        if tokens > room {
            return Err(EngineError::OverCapacity {
                tokens: tokens.next_multiple_of(page).saturating_mul(job.rows),
                capacity,
            });
        }
        let room = room.min(self.choose_rotation(job).unwrap_or(room));
        job.max_new_tokens = job.max_new_tokens.min(room - tokens + 1);
        Ok(())
    }

    /// A task keeps one set of factors for life. Returns the positions that it may then fill.
    fn choose_rotation(&self, job: &mut Job) -> Option<usize> {
        let RopeScaling::Long { original_positions, .. } = self.description().rope()?.scaling
        else {
            return None;
        };
        let reach = match self.plan().numerics {
            // transformers changes over in the middle of an answer, where ours then ends.
            Numerics::Reference => job.prompt.len(),
            Numerics::Invariant => job.cached_positions(),
        };
        job.is_long = reach > original_positions;
        (!job.is_long).then_some(original_positions)
    }
}
