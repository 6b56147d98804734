//! A model of either kind on the machine's slots, and on those that are left after a loss.

use std::ops::Range;
use std::sync::Arc;

use crynux_protocol::plan::{Mode, Plan};

use crate::devices::Machine;
use crate::planner::{self, ModeChoice, PlanError, PlanOptions};
use crate::ranks::supervisor::{Deployment, ModelKind};

#[derive(Debug)]
pub struct PlannedModel {
    pub deployment: Arc<Deployment>,
    pub(super) options: PlanOptions,
}

impl PlannedModel {
    /// Those of a group's slots that the plan uses. It counts them from the group's first.
    pub(super) fn slots(&self, group: &Range<usize>) -> impl Iterator<Item = usize> {
        self.deployment.plan.ranks.iter().map(|rank| group.start + rank.slot)
    }

    /// The model on the group's slots that are not lost, if that gives the same bytes. Otherwise,
    /// why not.
    pub(super) fn place(
        &self,
        machine: &Machine,
        group: Range<usize>,
        is_lost: impl Fn(usize) -> bool,
    ) -> Result<Arc<Deployment>, String> {
        let has_lost_one = self.slots(&group).any(&is_lost);
        let (mut plan, kept): (_, Vec<usize>) = match has_lost_one {
            false if group.start == 0 => return Ok(self.deployment.clone()),
            false => (self.deployment.plan.clone(), group.collect()),
            true => {
                let kept: Vec<_> = group.filter(|&slot| !is_lost(slot)).collect();
                (self.plan_for(machine, &kept)?, kept)
            }
        };
        plan.ranks.iter_mut().for_each(|rank| rank.slot = kept[rank.slot]);
        Ok(Arc::new(Deployment { plan, ..(*self.deployment).clone() }))
    }

    fn plan_for(&self, machine: &Machine, kept: &[usize]) -> Result<Plan, String> {
        if kept.is_empty() {
            return Err("no other device is left".into());
        }
        let slots = kept.iter().map(|&slot| machine.slots[slot].clone()).collect();
        let plan = self
            .plan_again(&Machine { slots, replicas: 1, ..*machine })
            .map_err(|error| format!("the other devices cannot take over: {error}"))?;
        if plan.fingerprint != self.deployment.plan.fingerprint {
            return Err("a plan for the other devices would give other bytes".into());
        }
        Ok(plan)
    }

    fn plan_again(&self, machine: &Machine) -> Result<Plan, PlanError> {
        let Deployment { kind, plan: first, .. } = &*self.deployment;
        let mut options = self.options.clone();
        // Fewer cards may suddenly divide the heads, and tensor parallel would move the bits.
        if first.mode == Mode::DeviceMap {
            options.mode = ModeChoice::DeviceMap;
        } else if first.numerics.is_split_invariant() {
            options.mode = ModeChoice::Auto;
        }
        match kind {
            ModelKind::Decoder(model) => planner::plan(model, first.dtype, machine, &options),
            ModelKind::Pipeline(pipeline) => {
                planner::plan_pipeline(pipeline, first.dtype, first.context, machine, &options)
            }
            ModelKind::Nothing => Ok(planner::plan_links(machine, first.numerics)),
        }
    }
}
