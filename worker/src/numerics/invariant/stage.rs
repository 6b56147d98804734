//! A rank's weights: matrices as `[outputs, inputs]`, with those that share an input stacked.

use std::ops::Range;

use crynux_protocol::description::{Description, Layout, Part, TensorId};
use crynux_protocol::message::Assignment;
use crynux_protocol::plan::{Mode, RankPlan};
use tch::{Kind, Tensor};

use crate::decoder::Frequencies;
use crate::device::{Device, kind_of};
use crate::error::Result;
use crate::weights::Loader;

pub struct Stage {
    pub device: Device,
    pub kind: Kind,
    pub model: Description,
    pub share: RankPlan,
    /// The shares of the ranks that hold these layers, this one's included, by rank.
    pub partners: Vec<RankPlan>,
    pub embedding: Option<Tensor>,
    pub position_embedding: Option<Tensor>,
    pub frequencies: Option<Frequencies>,
    pub layers: Vec<Layer>,
    pub head: Option<Head>,
}

pub struct Layer {
    pub attention_norm: Affine,
    /// The rank's query heads, then its key heads, then its value heads.
    pub qkv: Affine,
    /// For queries and for keys.
    pub head_norms: Option<[Tensor; 2]>,
    pub output: Affine,
    pub mlp_norm: Affine,
    /// In a gated MLP, the gate's rows and then as many of `up`.
    pub up: Affine,
    pub down: Affine,
}

pub struct Head {
    pub norm: Affine,
    pub projection: Affine,
}

/// A contiguous matrix or a norm's scale, with its bias.
pub struct Affine {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl Stage {
    pub fn load(device: Device, assignment: &Assignment, loader: &mut Loader) -> Result<Self> {
        let Assignment { description: model, plan, rank, .. } = assignment;
        let share = plan.ranks[*rank].clone();
        let embedding = loader.take(TensorId::weight(None, Part::Embedding))?;
        let position_embedding = loader.take(TensorId::weight(None, Part::PositionEmbedding))?;
        let layers = share.layers.clone().map(|layer| Layer::load(model, &share, layer, loader));
        let layers = layers.collect::<Result<_>>()?;
        let head = share.samples.then(|| -> Result<_> {
            let projection = match embedding.as_ref().filter(|_| model.tied_head) {
                Some(embedding) => Affine { weight: rows(embedding, &share.vocab)?, bias: None },
                None => Affine::load(Layout::Linear, None, Part::Head, loader)?,
            };
            Ok(Head {
                norm: Affine::load(Layout::Linear, None, Part::FinalNorm, loader)?,
                projection,
            })
        });
        let frequencies = model.rope().map(|rope| Frequencies::new(rope, false, device.torch()));
        let frequencies = frequencies.transpose()?;
        Ok(Self {
            device,
            kind: kind_of(plan.dtype),
            model: model.clone(),
            partners: match plan.mode {
                Mode::TensorParallel => plan.ranks.clone(),
                Mode::DeviceMap => vec![share.clone()],
            },
            head: head.transpose()?,
            share,
            embedding,
            position_embedding,
            frequencies,
            layers,
        })
    }

    /// Uninitialised, in the model's dtype.
    pub fn matrix(&self, rows: usize, columns: usize) -> Result<Tensor> {
        Ok(Tensor::f_empty([rows as i64, columns as i64], (self.kind, self.device.torch()))?)
    }

    /// `layer` counts from the first of the stage.
    pub fn settings(&self, layer: usize) -> crynux_protocol::description::Layer {
        self.model.layers[self.share.layers.start + layer]
    }
}

impl Layer {
    fn load(
        model: &Description,
        share: &RankPlan,
        layer: usize,
        loader: &mut Loader,
    ) -> Result<Self> {
        let mut load = |part| Affine::load(model.layout, Some(layer), part, loader);
        let qkv = match model.layout {
            Layout::Linear | Layout::Joined => {
                [load(Part::Query)?, load(Part::Key)?, load(Part::Value)?]
            }
            Layout::Conv1d => {
                let all = load(Part::QueryKeyValue)?;
                let heads = |first: usize, own: &Range<usize>| {
                    all.rows(
                        &((first + own.start) * model.head_dim..(first + own.end) * model.head_dim),
                    )
                };
                let (keys, values) = (model.heads, model.heads + model.kv_heads);
                [
                    heads(0, &share.heads)?,
                    heads(keys, &share.kv_heads)?,
                    heads(values, &share.kv_heads)?,
                ]
            }
        };
        Ok(Self {
            attention_norm: load(Part::AttentionNorm)?,
            qkv: Affine::stack(&qkv)?,
            head_norms: match model.qk_norm {
                true => Some([load(Part::QueryNorm)?.weight, load(Part::KeyNorm)?.weight]),
                false => None,
            },
            output: load(Part::AttentionOutput)?,
            mlp_norm: load(Part::MlpNorm)?,
            up: match model.gated_mlp {
                true => Affine::stack(&[load(Part::Gate)?, load(Part::Up)?])?,
                false => load(Part::Up)?,
            },
            down: load(Part::Down)?,
        })
    }
}

impl Affine {
    fn load(layout: Layout, layer: Option<usize>, part: Part, loader: &mut Loader) -> Result<Self> {
        let stored = loader.weight(layer, part)?;
        let weight = if layout == Layout::Conv1d { stored.f_tr()?.f_contiguous()? } else { stored };
        Ok(Self { weight, bias: loader.take(TensorId::bias(layer, part))? })
    }

    fn rows(&self, range: &Range<usize>) -> Result<Self> {
        let bias = self.bias.as_ref().map(|bias| rows(bias, range)).transpose()?;
        Ok(Self { weight: rows(&self.weight, range)?, bias })
    }

    fn stack(parts: &[Self]) -> Result<Self> {
        let weights: Vec<_> = parts.iter().map(|part| &part.weight).collect();
        let biases: Option<Vec<_>> = parts.iter().map(|part| part.bias.as_ref()).collect();
        let bias = biases.map(|biases| Tensor::f_cat(&biases, 0)).transpose()?;
        Ok(Self { weight: Tensor::f_cat(&weights, 0)?, bias })
    }
}

fn rows(tensor: &Tensor, range: &Range<usize>) -> Result<Tensor> {
    Ok(tensor.f_narrow(0, range.start as i64, range.len() as i64)?)
}
