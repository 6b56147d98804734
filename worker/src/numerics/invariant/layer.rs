//! A layer's weights: matrices as `[outputs, inputs]`, with those that share an input stacked.

use std::ops::Range;

use crynux_protocol::description::{Description, Layout, Part, TensorId};
use crynux_protocol::plan::RankPlan;
use tch::Tensor;

use crate::error::Result;
use crate::weights::{Loader, Matrix, Rows};

pub struct Layer {
    pub attention_norm: Params,
    /// The rank's query heads, then its key heads, its value heads, and any gates. In linear
    /// attention each value head's beta follows, and then each one's dt.
    pub qkv: Linear,
    /// The norms of the queries and of the keys.
    pub head_norms: Option<[Tensor; 2]>,
    pub linear_attention: Option<LinearAttentionWeights>,
    pub output: Linear,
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
    pub up: Linear,
    pub down: Linear,
}

pub struct Experts {
    /// A row for each expert, and then the shared one's gate.
    pub router: Linear,
    /// Each has a matrix like an [`Mlp`]'s for every expert.
    pub up: Matrix,
    pub down: Matrix,
}

pub struct Linear {
    pub weight: Matrix,
    pub bias: Option<Tensor>,
}

/// A norm's scale and bias.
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
            attention_norm: parts.norm(Part::AttentionNorm)?,
            qkv,
            head_norms: match model.qk_norm && !settings.is_linear {
                true => Some([parts.weight(Part::QueryNorm)?, parts.weight(Part::KeyNorm)?]),
                false => None,
            },
            linear_attention,
            output: parts.affine(&[output], false)?,
            mlp_norm: parts.norm(Part::MlpNorm)?,
            mlp: model.has_dense_mlp(layer).then(|| parts.mlp()).transpose()?,
            experts: experts.map(|them| parts.experts(them.count, them.has_shared)).transpose()?,
            result_norms: match model.result_norms {
                true => [
                    Some(parts.norm(Part::AttentionResultNorm)?),
                    Some(parts.norm(Part::MlpResultNorm)?),
                ],
                false => [None, None],
            },
        })
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let mlp = self.mlp.iter().flat_map(|mlp| [&mlp.up, &mlp.down]);
        let experts = self.experts.iter().flat_map(|it| [&it.router.weight, &it.up, &it.down]);
        [&self.qkv, &self.output].into_iter().chain(mlp).map(|it| &it.weight).chain(experts)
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

    fn norm(&mut self, part: Part) -> Result<Params> {
        Params::load(self.layer, part, self.loader)
    }

    fn affine(&mut self, parts: &[Part], is_gated: bool) -> Result<Linear> {
        let parts = Vec::from_iter(parts.iter().map(|&part| self.all_rows(part)));
        Linear::load(&parts, is_gated, self.loader)
    }

    fn stacked(&mut self, parts: &[Part]) -> Result<Tensor> {
        self.loader.stacked(parts.iter().map(|&part| TensorId::weight(self.layer, part)))
    }

    fn all_rows(&self, part: Part) -> Rows {
        Rows::all(TensorId::weight(self.layer, part))
    }

    fn qkv(&mut self) -> Result<Linear> {
        let Self { model, shard, .. } = *self;
        let heads = |part: Part, first: usize, own: &Range<usize>| {
            let outputs = (first + own.start) * model.head_dim..(first + own.end) * model.head_dim;
            Rows { outputs: Some(outputs), ..self.all_rows(part) }
        };
        let keys_and_values = [Part::Key, Part::Value].map(|part| self.all_rows(part));
        // Each head's queries are followed by its gates.
        let every_other = |first: usize| {
            (0..shard.heads.len()).map(move |head| heads(Part::Query, first + 2 * head, &(0..1)))
        };
        let parts: Vec<_> = match (model.layout, model.gated_attention) {
            (Layout::Conv1d, _) => vec![
                heads(Part::QueryKeyValue, 0, &shard.heads),
                heads(Part::QueryKeyValue, model.heads, &shard.kv_heads),
                heads(Part::QueryKeyValue, model.heads + model.kv_heads, &shard.kv_heads),
            ],
            (_, true) => every_other(0).chain(keys_and_values).chain(every_other(1)).collect(),
            (_, false) => [self.all_rows(Part::Query)].into_iter().chain(keys_and_values).collect(),
        };
        Linear::load(&parts, false, self.loader)
    }

    fn linear_qkv(&mut self) -> Result<Linear> {
        use Part::{Beta, LinearGate, LinearKey, LinearQuery, LinearValue, TimeStep};
        self.affine(&[LinearQuery, LinearKey, LinearValue, LinearGate, Beta, TimeStep], false)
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
        let is_gated = self.model.gated_mlp;
        let up = self.affine(&[Part::Gate, Part::Up][usize::from(!is_gated)..], is_gated)?;
        Ok(Mlp { up, down: self.affine(&[Part::Down], false)? })
    }

    fn experts(&mut self, count: usize, has_shared: bool) -> Result<Experts> {
        let router =
            self.affine(&[Part::Router, Part::SharedGate][..1 + usize::from(has_shared)], false)?;
        let of_each = |parts: &[Part]| {
            let rows = |part, expert| Rows::all(TensorId::item(self.layer, part, expert));
            Vec::from_iter(
                (0..count).map(|expert| parts.iter().map(|&part| rows(part, expert)).collect()),
            )
        };
        let (up, down) =
            (of_each(&[Part::ExpertGate, Part::ExpertUp]), of_each(&[Part::ExpertDown]));
        Ok(Experts {
            router,
            up: self.loader.expert_matrices(&up, true)?,
            down: self.loader.expert_matrices(&down, false)?,
        })
    }
}

impl Linear {
    /// Loads each part straight into its place, since a card's allocator would keep the memory of
    /// a temporary. See [`Loader::matrix`].
    pub fn load(parts: &[Rows], is_gated: bool, loader: &mut Loader) -> Result<Self> {
        let bias = |rows: &Rows| Rows { id: TensorId { bias: true, ..rows.id }, ..rows.clone() };
        let biases: Vec<_> = parts.iter().map(bias).collect();
        let is_biased = biases.iter().all(|rows| loader.has(rows.id));
        let bias = is_biased.then(|| loader.stacked_rows(&biases)).transpose()?;
        Ok(Self {
            weight: loader.matrix(parts, is_gated)?,
            bias: bias.map(|column| column.f_view([-1])).transpose()?,
        })
    }
}

impl Params {
    pub fn load(layer: Option<usize>, part: Part, loader: &mut Loader) -> Result<Self> {
        let weight = loader.weight(layer, part)?;
        Ok(Self { weight, bias: loader.take(TensorId::bias(layer, part))? })
    }
}
