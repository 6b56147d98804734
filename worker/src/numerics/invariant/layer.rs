//! A layer's weights: matrices as `[outputs, inputs]`, with those that share an input stacked.

use std::ops::Range;

use crynux_protocol::description::{Description, Layout, Part, TensorId};
use crynux_protocol::plan::RankPlan;
use tch::Tensor;

use crate::error::Result;
use crate::weights::Loader;

pub struct Layer {
    pub attention_norm: Params,
    /// The rank's query heads, then its key heads, its value heads, and any gates. In linear
    /// attention each value head's beta follows, and then each one's dt.
    pub qkv: Params,
    /// The norms of the queries and of the keys.
    pub head_norms: Option<[Tensor; 2]>,
    pub linear_attention: Option<LinearAttentionWeights>,
    pub output: Params,
    pub mlp_norm: Params,
    /// In a layer with experts, this is the shared expert.
    pub mlp: Option<Mlp>,
    pub experts: Option<Experts>,
    /// The norms of attention's result and of the MLP's.
    pub result_norms: [Option<Params>; 2],
}

/// The weights of linear attention between its two projections.
pub struct LinearAttentionWeights {
    /// `[taps, channels]`, the oldest position's first.
    pub conv_weight: Tensor,
    pub dt_bias: Tensor,
    pub a_log: Tensor,
    pub norm: Tensor,
}

pub struct Mlp {
    /// In a gated MLP, the gate's rows and then as many of `up`.
    pub up: Params,
    pub down: Params,
}

pub struct Experts {
    /// A row for each expert, and then the shared one's gate.
    pub router: Params,
    /// Each is `[experts, outputs, inputs]`, of matrices like an [`Mlp`]'s.
    pub up: Tensor,
    pub down: Tensor,
}

/// A contiguous matrix or a norm's scale, with its bias.
pub struct Params {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl Layer {
    pub fn load(
        model: &Description,
        shard: &RankPlan,
        layer: usize,
        loader: &mut Loader,
    ) -> Result<Self> {
        let settings = model.layers[layer];
        let mut parts = LayerLoader { model, shard, layer: Some(layer), loader };
        let (qkv, linear_attention, output) = match settings.is_linear {
            true => (parts.linear_qkv()?, Some(parts.linear_attention()?), Part::LinearOutput),
            false => (parts.qkv()?, None, Part::AttentionOutput),
        };
        let experts = model.experts.filter(|_| settings.is_sparse);
        Ok(Self {
            attention_norm: parts.affine(Part::AttentionNorm)?,
            qkv,
            head_norms: match model.qk_norm && !settings.is_linear {
                true => Some([parts.weight(Part::QueryNorm)?, parts.weight(Part::KeyNorm)?]),
                false => None,
            },
            linear_attention,
            output: parts.affine(output)?,
            mlp_norm: parts.affine(Part::MlpNorm)?,
            mlp: model.has_dense_mlp(layer).then(|| parts.mlp()).transpose()?,
            experts: experts.map(|them| parts.experts(them.count, them.has_shared)).transpose()?,
            result_norms: match model.result_norms {
                true => [
                    Some(parts.affine(Part::AttentionResultNorm)?),
                    Some(parts.affine(Part::MlpResultNorm)?),
                ],
                false => [None, None],
            },
        })
    }
}

/// Loads one layer's tensors.
struct LayerLoader<'a, 'b> {
    model: &'a Description,
    shard: &'a RankPlan,
    layer: Option<usize>,
    loader: &'a mut Loader<'b>,
}

impl LayerLoader<'_, '_> {
    fn weight(&mut self, part: Part) -> Result<Tensor> {
        self.loader.weight(self.layer, part)
    }

    fn affine(&mut self, part: Part) -> Result<Params> {
        Params::load(self.model.layout, self.layer, part, self.loader)
    }

    fn stacked(&mut self, parts: &[Part]) -> Result<Tensor> {
        self.loader.stacked(parts.iter().map(|&part| TensorId::weight(self.layer, part)))
    }

    fn qkv(&mut self) -> Result<Params> {
        let Self { model, shard, .. } = *self;
        let heads = |all: &Params, first: usize, own: &Range<usize>| {
            all.rows(&((first + own.start) * model.head_dim..(first + own.end) * model.head_dim))
        };
        if model.layout == Layout::Conv1d {
            let all = self.affine(Part::QueryKeyValue)?;
            return Params::stack(&[
                heads(&all, 0, &shard.heads)?,
                heads(&all, model.heads, &shard.kv_heads)?,
                heads(&all, model.heads + model.kv_heads, &shard.kv_heads)?,
            ]);
        }
        let queries = self.affine(Part::Query)?;
        let (keys, values) = (self.affine(Part::Key)?, self.affine(Part::Value)?);
        if !model.gated_attention {
            return Params::stack(&[queries, keys, values]);
        }
        let every_other = |first: usize| {
            let own = (0..shard.heads.len()).map(|head| heads(&queries, first + 2 * head, &(0..1)));
            Params::stack(&own.collect::<Result<Vec<_>>>()?)
        };
        Params::stack(&[every_other(0)?, keys, values, every_other(1)?])
    }

    fn linear_qkv(&mut self) -> Result<Params> {
        use Part::{Beta, LinearGate, LinearKey, LinearQuery, LinearValue, TimeStep};
        let parts = [LinearQuery, LinearKey, LinearValue, LinearGate, Beta, TimeStep];
        Ok(Params { weight: self.stacked(&parts)?, bias: None })
    }

    fn linear_attention(&mut self) -> Result<LinearAttentionWeights> {
        let taps = self.stacked(&[Part::QueryConv, Part::KeyConv, Part::ValueConv])?;
        Ok(LinearAttentionWeights {
            conv_weight: taps.f_tr()?.f_contiguous()?,
            dt_bias: self.weight(Part::TimeStepBias)?,
            a_log: self.weight(Part::Decay)?,
            norm: self.weight(Part::LinearNorm)?,
        })
    }

    fn mlp(&mut self) -> Result<Mlp> {
        let up = match self.model.gated_mlp {
            true => Params::stack(&[self.affine(Part::Gate)?, self.affine(Part::Up)?])?,
            false => self.affine(Part::Up)?,
        };
        Ok(Mlp { up, down: self.affine(Part::Down)? })
    }

    fn experts(&mut self, count: usize, has_shared: bool) -> Result<Experts> {
        let router =
            self.stacked(&[Part::Router, Part::SharedGate][..1 + usize::from(has_shared)])?;
        let layer = self.layer;
        let mut of_each = |parts: &[Part]| -> Result<Tensor> {
            let ids = |expert| parts.iter().map(move |&part| TensorId::item(layer, part, expert));
            let all = self.loader.stacked((0..count).flat_map(ids))?;
            let (rows, columns) = all.size2()?;
            Ok(all.f_view([count as i64, rows / count as i64, columns])?)
        };
        Ok(Experts {
            router: Params { weight: router, bias: None },
            up: of_each(&[Part::ExpertGate, Part::ExpertUp])?,
            down: of_each(&[Part::ExpertDown])?,
        })
    }
}

impl Params {
    pub fn load(
        layout: Layout,
        layer: Option<usize>,
        part: Part,
        loader: &mut Loader,
    ) -> Result<Self> {
        let stored = loader.weight(layer, part)?;
        let weight = if layout == Layout::Conv1d { stored.f_tr()?.f_contiguous()? } else { stored };
        Ok(Self { weight, bias: loader.take(TensorId::bias(layer, part))? })
    }

    pub fn rows(&self, range: &Range<usize>) -> Result<Self> {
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
