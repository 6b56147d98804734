//! Loads and holds the consecutive units of a pipeline that belong to one rank.

use std::collections::HashMap;
use std::ops::Range;

use crynux_protocol::description::TensorId;
use crynux_protocol::diffusion::{ADAPTER_DOWN, ADAPTER_UP, Component, Pipeline};
use crynux_protocol::message::LoadRequest;
use crynux_protocol::progress::ProgressRecord;
use tch::{Kind, Tensor};

use super::module::{Module, Tensors, channels_first, channels_last};
use super::ops::{self, Ops};
use crate::collective::Group;
use crate::device::{Device, kind_of};
use crate::error::{Error, Result};
use crate::sys::host_memory::byte_size;
use crate::weights::Loader;

/// Projections of one input are stacked into one matmul. Each entry has the module, the projections
/// and the stack's name.
const STACKS: [(&str, &[&str], &str); 4] = [
    ("self_attn.", &["q_proj", "k_proj", "v_proj"], "qkv"),
    ("attn1.", &["to_q", "to_k", "to_v"], "qkv"),
    ("attn2.", &["to_k", "to_v"], "kv"),
    ("decoder.mid_block.attentions.0.", &["to_q", "to_k", "to_v"], "qkv"),
];

pub struct Stage {
    pub device: Device,
    pub kind: Kind,
    pub pipeline: Pipeline,
    pub units: Range<usize>,
    loaded_units: Vec<Unit>,
}

struct Unit {
    component: Component,
    tensors: Tensors,
    ops: Box<dyn Ops>,
}

impl Stage {
    pub fn load(
        device: Device,
        request: &LoadRequest<Pipeline>,
        progress: &ProgressRecord,
    ) -> Result<Self> {
        let LoadRequest { description: pipeline, plan, rank, .. } = request;
        let (units, components) = (plan.ranks[*rank].layers.clone(), pipeline.components());
        let load = |unit: usize| {
            let component = components[unit];
            let ops = ops::load(device, kind_of(pipeline.dtype_of(component, plan.dtype)))?;
            Ok(Unit { component, ops, tensors: load_unit(device, request, unit, progress)? })
        };
        let loaded_units = units.clone().map(load).collect::<Result<_>>()?;
        Ok(Self {
            device,
            kind: kind_of(plan.dtype),
            pipeline: pipeline.clone(),
            units,
            loaded_units,
        })
    }

    pub fn weight_bytes(&self) -> u64 {
        self.loaded_units
            .iter()
            .flat_map(|unit| unit.tensors.values())
            .map(byte_size)
            .sum::<usize>() as u64
    }

    pub fn modules<'a>(
        &'a self,
        group: &'a Group,
    ) -> impl Iterator<Item = (Component, Module<'a>)> {
        self.loaded_units.iter().map(move |unit| {
            (unit.component, Module::root(&unit.tensors, group, unit.ops.as_ref()))
        })
    }

    pub fn module<'a>(&'a self, group: &'a Group, wanted: Component) -> Option<Module<'a>> {
        self.modules(group).find(|(component, _)| *component == wanted).map(|(_, module)| module)
    }

    pub fn holds(&self, unit: usize) -> bool {
        self.units.contains(&unit)
    }

    /// Receives a tensor from the previous rank.
    pub fn receive(&self, group: &Group, shape: &[i64], kind: Kind) -> Result<Tensor> {
        let mut tensor = Tensor::f_empty(shape, (kind, self.device.torch()))?;
        group.receive(&mut tensor, group.rank() - 1)?;
        Ok(tensor)
    }

    /// Sends a tensor to the next rank.
    pub fn send(&self, group: &Group, tensor: &Tensor) -> Result<()> {
        group.send(&tensor.f_contiguous()?, group.rank() + 1)
    }
}

fn load_unit(
    device: Device,
    request: &LoadRequest<Pipeline>,
    unit: usize,
    progress: &ProgressRecord,
) -> Result<Tensors> {
    let pipeline = &request.description;
    let component = pipeline.components()[unit];
    let listed = pipeline.tensors(unit);
    let ids: HashMap<&str, TensorId> =
        listed.iter().map(|(name, tensor)| (name.as_str(), tensor.id)).collect();
    let dtype = pipeline.dtype_of(component, request.plan.dtype);
    let whole = listed.iter().map(|(_, tensor)| tensor.clone());
    let mut loader = Loader::of_whole(device, request, dtype, whole, progress)?;
    let mut take = |name: &str| {
        let tensor = ids.get(name).map(|&id| loader.take(id)).transpose()?.flatten();
        tensor.ok_or_else(|| Error::fault(format!("the plan lacks {name}")))
    };

    let mut tensors = Tensors::new();
    for parameter in pipeline.parameters(component) {
        let mut tensor = take(&parameter.name)?;
        if let Some(module) = parameter.module()
            && let Some(adapter) =
                pipeline.adapters.get(&format!("{}.{module}", component.network()))
        {
            let up = take(&format!("{module}.{ADAPTER_UP}"))?.f_to_kind(Kind::Float)?;
            let down = take(&format!("{module}.{ADAPTER_DOWN}"))?.f_to_kind(Kind::Float)?;
            let mut change = up.f_mm(&down)?.f_mul_scalar_(adapter.scale)?.f_view_as(&tensor)?;
            tensor.f_copy_(&change.f_add_(&tensor)?)?;
        }
        let tensor = match parameter.shape[..] {
            // The checker's patches are cut by a convolution, whatever their size.
            [outputs, _, 1, 1] if component != Component::SafetyChecker => {
                tensor.f_view([outputs as i64, -1])?
            }
            [_, _, _, _] => channels_first(&channels_last(&tensor)?)?,
            _ => tensor,
        };
        tensors.insert(parameter.name.clone(), tensor);
        stack_if_complete(&mut tensors, &parameter.name)?;
    }
    Ok(tensors)
}

/// Stacks projections as soon as all are loaded, so that their memory is reused for the next ones.
fn stack_if_complete(tensors: &mut Tensors, newest: &str) -> Result<()> {
    let Some((module, leaf)) = newest.rsplit_once('.') else { return Ok(()) };
    for (owner, parts, stacked) in STACKS {
        let at = parts.last().and_then(|last| module.strip_suffix(last));
        if let Some(at) = at.filter(|at| at.ends_with(owner)) {
            let remove = |part| tensors.remove(&format!("{at}{part}.{leaf}"));
            let parts: Vec<Tensor> = parts.iter().filter_map(remove).collect();
            tensors.insert(format!("{at}{stacked}.{leaf}"), Tensor::f_cat(&parts, 0)?);
        }
    }
    Ok(())
}
