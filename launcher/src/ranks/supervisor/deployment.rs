//! What the ranks are to hold.

use crynux_protocol::description::Description;
use crynux_protocol::diffusion::Pipeline;
use crynux_protocol::message::{Assignment, Command};
use crynux_protocol::plan::Plan;
use crynux_protocol::weights::Weights;

/// A model, and the plan that places it on the machine's slots.
#[derive(Clone, Debug, PartialEq)]
pub struct Deployment {
    pub blueprint: Blueprint,
    pub weights: Weights,
    pub plan: Plan,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Blueprint {
    Decoder(Box<Description>),
    Pipeline(Box<Pipeline>),
    /// For a group that only measures its links.
    Nothing,
}

impl Deployment {
    pub fn weight_bytes(&self, rank: usize) -> u64 {
        match &self.blueprint {
            Blueprint::Decoder(model) => self.plan.weight_bytes(model, rank),
            Blueprint::Pipeline(pipeline) => pipeline.weight_bytes(&self.plan, rank),
            Blueprint::Nothing => 0,
        }
    }

    pub(super) fn load(&self, ticket: u64, rank: usize) -> Option<Command> {
        let Self { blueprint, weights, plan } = self.clone();
        Some(match blueprint {
            Blueprint::Decoder(model) => Command::Load(Box::new(Assignment {
                ticket,
                description: *model,
                weights,
                plan,
                rank,
            })),
            Blueprint::Pipeline(pipeline) => {
                let assignment = Assignment { ticket, description: *pipeline, weights, plan, rank };
                Command::LoadPipeline(Box::new(assignment))
            }
            Blueprint::Nothing => return None,
        })
    }
}
