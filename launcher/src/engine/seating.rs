//! A model of either kind on the machine's slots, and on those that are left after a loss.

use std::sync::Arc;

use crynux_protocol::plan::{Mode, Numerics, Plan};

use crate::devices::Machine;
use crate::planner::{self, ModeChoice, PlanError, PlanOptions};
use crate::supervisor::{Blueprint, Deployment};

#[derive(Debug)]
pub struct Seating {
    pub deployment: Arc<Deployment>,
    pub(super) options: PlanOptions,
}

impl Seating {
    /// The model on the slots that are not lost, if that gives the same bytes. Otherwise, why not.
    pub(super) fn place(
        &self,
        machine: &Machine,
        is_lost: impl Fn(usize) -> bool,
    ) -> Result<Arc<Deployment>, String> {
        let first = &self.deployment.plan;
        if !first.ranks.iter().any(|rank| is_lost(rank.slot)) {
            return Ok(self.deployment.clone());
        }
        let kept: Vec<usize> = (0..machine.slots.len()).filter(|&slot| !is_lost(slot)).collect();
        if kept.is_empty() {
            return Err("no other device is left".into());
        }
        let slots = kept.iter().map(|&slot| machine.slots[slot].clone()).collect();
        let mut plan = self
            .plan_again(&Machine { slots, ..*machine })
            .map_err(|error| format!("the other devices cannot take over: {error}"))?;
        if plan.fingerprint != first.fingerprint {
            return Err("a plan for the other devices would give other bytes".into());
        }
        plan.ranks.iter_mut().for_each(|rank| rank.slot = kept[rank.slot]);
        Ok(Arc::new(Deployment { plan, ..(*self.deployment).clone() }))
    }

    fn plan_again(&self, machine: &Machine) -> Result<Plan, PlanError> {
        let Deployment { blueprint, plan: first, .. } = &*self.deployment;
        let mut options = self.options.clone();
        // Fewer cards may suddenly divide the heads, and tensor parallel would move the bits.
        if first.mode == Mode::DeviceMap {
            options.mode = ModeChoice::DeviceMap;
        } else if first.numerics == Numerics::Invariant {
            options.mode = ModeChoice::Auto;
        }
        match blueprint {
            Blueprint::Decoder(model) => planner::plan(model, first.dtype, machine, &options),
            Blueprint::Pipeline(pipeline) => {
                planner::plan_pipeline(pipeline, first.dtype, first.context, machine, &options)
            }
        }
    }
}
