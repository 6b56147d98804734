//! What the layers of a model must have in common. Only attention has kernels for each shape.

use crynux_protocol::description::{
    Activation, Description, Experts, Join, Layer, LinearAttention,
};

use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub struct CommonBlocks {
    pub activation: Activation,
    /// Whether MLPs multiply their activation by a second projection.
    pub is_gated: bool,
    pub experts: Option<Experts>,
    pub linear: Option<LinearAttention>,
}

impl CommonBlocks {
    pub fn of(model: &Description) -> Result<Self> {
        let layers = || model.layers.iter();
        // A result norm's kernel does these sums.
        let needs_norm = |layer: &Layer| {
            layer.has_output_scale || layer.experts().and_then(Experts::join) == Some(Join::Normed)
        };
        if layers().any(|layer| needs_norm(layer) && !layer.has_result_norms) {
            return Err(Error::configuration("a scaled or normed result needs result norms"));
        }
        let experts = || layers().filter_map(Layer::experts).copied();
        let mlps = layers().filter_map(Layer::mlp).copied().chain(experts().map(|it| it.mlp));
        let activation = only("activation", mlps.map(|mlp| (mlp.activation, mlp.is_gated)))?;
        let (activation, is_gated) = activation.ok_or_else(|| Error::fault("there is no layer"))?;
        let linear = only("linear attention", layers().filter_map(Layer::linear_attention))?;
        Ok(Self {
            activation,
            is_gated,
            experts: only("experts", experts())?,
            linear: linear.copied(),
        })
    }
}

fn only<T: PartialEq>(what: &str, mut all: impl Iterator<Item = T>) -> Result<Option<T>> {
    let first = all.next();
    match all.all(|other| Some(other) == first) {
        true => Ok(first),
        false => Err(Error::configuration(format!("the layers must all have the same {what}"))),
    }
}
