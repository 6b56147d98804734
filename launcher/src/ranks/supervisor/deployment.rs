//! The model and plan that a group is to load.

use crynux_protocol::description::Description;
use crynux_protocol::diffusion::Pipeline;
use crynux_protocol::draft::Drafter;
use crynux_protocol::message::{Command, LoadRequest};
use crynux_protocol::plan::Plan;
use crynux_protocol::weights::{StampedFile, Weights};

/// A model, and the plan that places it on the machine's slots.
#[derive(Clone, Debug, PartialEq)]
pub struct Deployment {
    pub kind: ModelKind,
    pub weights: Weights,
    pub plan: Plan,
    /// The drafter, if the plan has one.
    pub drafter: Option<Drafter>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ModelKind {
    Decoder(Box<Description>),
    Pipeline(Box<Pipeline>),
    /// For a group that only measures its links.
    Nothing,
}

impl Deployment {
    /// The same model under another plan, which may have left the drafter out.
    pub fn with_plan(&self, plan: Plan) -> Self {
        let drafter = plan.drafter_kind().and(self.drafter.clone());
        Self { kind: self.kind.clone(), weights: self.weights.clone(), plan, drafter }
    }

    /// The model's weight files, and then the drafter's.
    pub fn files(&self) -> impl Iterator<Item = &StampedFile> {
        self.weights.files().iter().chain(self.drafter.iter().flat_map(|it| it.weights.files()))
    }

    pub fn weight_bytes(&self, rank: usize) -> u64 {
        match &self.kind {
            ModelKind::Decoder(model) => self.plan.weight_bytes(model, rank),
            ModelKind::Pipeline(pipeline) => pipeline.weight_bytes(&self.plan, rank),
            ModelKind::Nothing => 0,
        }
    }

    pub(super) fn load(&self, load_id: u64, rank: usize) -> Option<Command> {
        let Self { kind, weights, plan, drafter } = self.clone();
        Some(match kind {
            ModelKind::Decoder(model) => Command::Load(Box::new(LoadRequest {
                load_id,
                description: *model,
                weights,
                plan,
                rank,
                drafter,
            })),
            ModelKind::Pipeline(pipeline) => {
                let request =
                    LoadRequest { load_id, description: *pipeline, weights, plan, rank, drafter };
                Command::LoadPipeline(Box::new(request))
            }
            ModelKind::Nothing => return None,
        })
    }
}
