//! Loads a vision tower's weights, and encodes a job's pictures into features.

use std::collections::BTreeMap;

use crynux_protocol::description::{ModuleScope, Part, Role, TensorId, Vision};
use crynux_protocol::images::{Picture, VisionInput};
use crynux_protocol::job::Job;
use crynux_protocol::message::LoadRequest;
use crynux_protocol::plan::Transformers;
use tch::{Kind, Tensor};

use super::attention::Attention;
use super::layout::PatchLayout;
use crate::collective::Group;
use crate::device::{Device, kind_of};
use crate::error::{Error, Result};
use crate::nn::{ImageFeatures, Linear, Quantizer, WeightAndBias};
use crate::weights::Loader;

pub struct Tower {
    pub(super) vision: Vision,
    pub(super) device: Device,
    pub(super) kind: Kind,
    pub(super) transformers: Transformers,
    /// Whether pictures go through together, with the padding and masks that this takes.
    pub(super) is_batched: bool,
    modules: BTreeMap<(ModuleScope, Role), WeightAndBias>,
    linears: BTreeMap<(ModuleScope, Role), Linear>,
}

impl Tower {
    /// `None` if the model has no tower, or the rank does not embed.
    pub fn load(
        device: Device,
        request: &LoadRequest,
        loader: &mut Loader,
    ) -> Result<Option<Self>> {
        let LoadRequest { description, plan, rank, .. } = request;
        let vision = description.vision.clone().filter(|_| plan.ranks[*rank].embeds);
        let Some(vision) = vision else { return Ok(None) };
        let mut ids = (0..).map(|item| TensorId::item(None, Part::Vision, item));
        let mut next = || {
            let tensor = ids.next().map(|id| loader.take(id)).transpose()?.flatten();
            tensor.ok_or_else(|| Error::fault("the plan lacks a tensor of the vision tower"))
        };
        let quantizer = Quantizer::new(device, description.bitsandbytes)?;
        let (mut modules, mut linears) = (BTreeMap::new(), BTreeMap::new());
        for module in vision.modules() {
            let weight = next()?;
            let bias = module.has_bias.then(&mut next).transpose()?;
            let key = (module.scope, module.role);
            if module.is_linear() {
                let matrix = WeightAndBias { weight: weight.f_tr()?, bias };
                linears.insert(key, quantizer.linear(matrix)?);
            } else {
                modules.insert(key, WeightAndBias { weight, bias });
            }
        }
        let (kind, transformers) = (kind_of(plan.dtype), plan.transformers);
        let is_batched = plan.numerics.matches_transformers();
        Ok(Some(Self { vision, device, kind, transformers, is_batched, modules, linears }))
    }

    /// All of a job's pictures in one batch, as transformers encodes them. `images` are the job's,
    /// which the launcher has checked against its prompt.
    pub fn encode(&self, group: &Group, job: &Job, images: &VisionInput) -> Result<ImageFeatures> {
        let token_positions = self.vision.image_token_positions(&job.prompt, &images.pictures);
        let token_positions =
            token_positions.map_err(|mismatch| Error::fault(mismatch.to_string()))?;
        let run = |copies| {
            let pictures = Vec::from_iter((0..copies).flat_map(|_| &images.pictures));
            self.run(group, &pictures, &images.levels)
        };
        let (embeddings, deepstack) = match self.transformers {
            Transformers::V5_14 => run(job.rows)?,
            // It encodes the pictures before it repeats the prompt for each row.
            Transformers::V5_19 => {
                let (embeddings, deepstack) = run(1)?;
                let repeat = |features: &Tensor| Ok(features.f_repeat([job.rows as i64, 1])?);
                (repeat(&embeddings)?, deepstack.iter().map(repeat).collect::<Result<_>>()?)
            }
        };
        Ok(ImageFeatures { token_positions, embeddings, deepstack })
    }

    /// One picture, whose features then depend on no other.
    pub fn encode_picture(
        &self,
        group: &Group,
        images: &VisionInput,
        index: usize,
        token_positions: Vec<usize>,
    ) -> Result<ImageFeatures> {
        // libtorch's sums depend on how many threads share them.
        tch::set_num_threads(1);
        let outcome = self.run(group, &[&images.pictures[index]], &images.levels);
        tch::set_num_threads(self.device.threads() as i32);
        let (embeddings, deepstack) = outcome?;
        Ok(ImageFeatures { token_positions, embeddings, deepstack })
    }

    pub fn release_activations(&self) -> Result<()> {
        self.device.release_cached_memory()
    }

    fn run(
        &self,
        group: &Group,
        pictures: &[&Picture],
        levels: &[Vec<f32>; 3],
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let layout = PatchLayout::new(&self.vision, pictures, self.is_batched);
        let mut hidden = self.embed(group, pictures, levels, &layout)?;
        let attention = Attention::new(self, &layout)?;
        let mut deepstack = Vec::new();
        for block in 0..self.vision.depth {
            self.run_block(group, block, &attention, &mut hidden)?;
            if self.vision.deep_blocks().contains(&block) {
                deepstack.push(self.merge(
                    group,
                    ModuleScope::Deep(deepstack.len()),
                    &hidden,
                    &layout,
                )?);
            }
        }
        drop(attention);
        Ok((self.merge(group, ModuleScope::Output, &hidden, &layout)?, deepstack))
    }

    pub(super) fn has(&self, scope: ModuleScope, role: Role) -> bool {
        self.linears.contains_key(&(scope, role)) || self.modules.contains_key(&(scope, role))
    }

    pub(super) fn linear(&self, scope: ModuleScope, role: Role) -> Result<&Linear> {
        self.linears.get(&(scope, role)).ok_or_else(|| lacks(scope, role))
    }

    pub(super) fn module(&self, scope: ModuleScope, role: Role) -> Result<&WeightAndBias> {
        self.modules.get(&(scope, role)).ok_or_else(|| lacks(scope, role))
    }
}

fn lacks(scope: ModuleScope, role: Role) -> Error {
    Error::fault(format!("the tower has no {role:?} at {scope:?}"))
}
