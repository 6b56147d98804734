//! The decoder's blocks: each rank computes its own columns, and an all-gather joins them.

use crynux_protocol::plan::RankPlan;
use tch::Tensor;

use super::backend::{Epilogue, Kernels};
use super::images::PassImages;
use super::layer::{Experts, Linear, Mlp, Params};
use super::stage::Stage;
use crate::collective::Group;
use crate::decoder::{Blocks, forward};
use crate::error::{Error, Result};

/// Returns the logits, on a rank that samples.
pub fn run(
    stage: &Stage,
    group: &Group,
    kernels: &impl Kernels,
    images: Option<PassImages>,
) -> Result<Option<Tensor>> {
    forward(&mut Pass { stage, group, kernels, images }, &stage.shard, group)
}

struct Pass<'a, K> {
    stage: &'a Stage,
    group: &'a Group,
    kernels: &'a K,
    images: Option<PassImages<'a>>,
}

impl<K: Kernels> Pass<'_, K> {
    /// Computes a matrix of `total` columns, of which each rank computes as many as `columns` says.
    /// All parts are padded to the widest, which is the width that `compute` is given.
    fn gather_columns(
        &self,
        total: usize,
        columns: impl Fn(&RankPlan) -> usize,
        compute: impl FnOnce(usize) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let widths: Vec<usize> = self.stage.peer_shards.iter().map(columns).collect();
        let widest = widths.iter().copied().max().unwrap_or(total);
        let part = compute(widest)?;
        if widest == total {
            return Ok(part);
        }
        (self.stage.gather)(self.group, &part, &widths, total)
    }

    /// Ends a block, whose last step `compute` takes for the rank's columns.
    fn add_result(
        &self,
        residual: &Tensor,
        norm: Option<&Params>,
        compute: impl FnOnce(Epilogue, usize) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let gather_columns = |epilogue| {
            self.gather_columns(
                self.stage.model.hidden,
                |rank| rank.hidden.len(),
                |width| compute(epilogue, width),
            )
        };
        match norm {
            Some(norm) => {
                self.kernels.add_norm(residual, &gather_columns(Epilogue::Identity)?, norm)
            }
            None => gather_columns(Epilogue::AddResidual {
                residual,
                first_column: self.stage.shard.hidden.start,
            }),
        }
    }

    /// A matmul that stays on the rank.
    fn project(&self, input: &Tensor, matrix: &Linear) -> Result<Tensor> {
        self.kernels.matmul(input, matrix, Epilogue::Identity, matrix.weight.rows())
    }

    fn attend(&self, index: usize, input: &Tensor) -> Result<Tensor> {
        let Stage { model, layers, .. } = self.stage;
        let qkv = || self.project(input, &layers[index].qkv);
        let Some(linear) = self.stage.linear().filter(|_| layers[index].linear_attention.is_some())
        else {
            return self.gather_columns(
                model.heads * model.head_dim,
                |rank| rank.heads.len() * model.head_dim,
                |width| self.kernels.attention(index, qkv()?, width),
            );
        };
        self.gather_columns(
            linear.model.value_heads * linear.model.value_dim,
            |rank| rank.linear_heads.len() * linear.model.value_dim,
            |width| self.kernels.linear_attention(index, qkv()?, width),
        )
    }

    fn activations(&self, input: &Tensor, mlp: &Mlp) -> Result<Tensor> {
        self.gather_columns(
            self.stage.model.intermediate,
            |rank| rank.intermediate.len(),
            |width| self.kernels.matmul(input, &mlp.up, Epilogue::Activate, width),
        )
    }

    /// The routes, and each pick's outputs in the rank's columns.
    fn run_experts(&self, input: &Tensor, experts: &Experts) -> Result<(K::Routes, Tensor)> {
        let Self { stage, kernels, .. } = self;
        let routes = kernels.route(&self.project(input, &experts.router)?)?;
        let inner = self.gather_columns(
            experts.down.depth(),
            |rank| rank.expert_intermediate.len(),
            |width| kernels.expert_matmul(&routes, input, &experts.up, true, width),
        )?;
        let columns = stage.shard.hidden.len();
        let picks = kernels.expert_matmul(&routes, &inner, &experts.down, false, columns)?;
        Ok((routes, picks))
    }
}

impl<K: Kernels> Blocks for Pass<'_, K> {
    type Hidden = Tensor;

    fn embed(&mut self) -> Result<Tensor> {
        let hidden = self.kernels.embed()?;
        self.images.map_or(Ok(()), |images| images.replace_embeddings(&hidden))?;
        Ok(hidden)
    }

    fn receive(&mut self, from: usize) -> Result<Tensor> {
        let mut hidden = self.stage.matrix(self.kernels.tokens(), self.stage.model.hidden)?;
        self.group.receive(&mut hidden, from)?;
        Ok(hidden)
    }

    fn attention(&mut self, index: usize, hidden: Tensor) -> Result<Tensor> {
        let layer = &self.stage.layers[index];
        let attended = self.attend(index, &self.kernels.norm(&hidden, &layer.attention_norm)?)?;
        self.add_result(&hidden, layer.result_norms[0].as_ref(), |epilogue, width| {
            self.kernels.matmul(&attended, &layer.output, epilogue, width)
        })
    }

    fn mlp(&mut self, index: usize, hidden: Tensor) -> Result<Tensor> {
        let layer = &self.stage.layers[index];
        let input = self.kernels.norm(&hidden, &layer.mlp_norm)?;
        let norm = layer.result_norms[1].as_ref();
        let hidden = match (&layer.experts, &layer.mlp) {
            (Some(experts), shared) => {
                let shared = shared.as_ref();
                let shared =
                    shared.map(|mlp| self.project(&self.activations(&input, mlp)?, &mlp.down));
                let (shared, (routes, picks)) =
                    (shared.transpose()?, self.run_experts(&input, experts)?);
                self.add_result(&hidden, norm, |epilogue, width| {
                    self.kernels.combine_experts(&routes, &picks, shared.as_ref(), epilogue, width)
                })?
            }
            (None, Some(mlp)) => {
                let inner = self.activations(&input, mlp)?;
                self.add_result(&hidden, norm, |epilogue, width| {
                    self.kernels.matmul(&inner, &mlp.down, epilogue, width)
                })?
            }
            (None, None) => return Err(Error::fault("a layer has neither experts nor an MLP")),
        };
        self.images.map_or(Ok(()), |images| images.add_after(index, &hidden))?;
        Ok(hidden)
    }

    fn send(&mut self, hidden: Tensor, to: usize) -> Result<()> {
        self.group.send(&hidden, to)
    }

    fn head(&mut self, hidden: Tensor) -> Result<Tensor> {
        let head = self.stage.head.as_ref();
        let head = head.ok_or_else(|| Error::fault("the last stage has no head"))?;
        let input = self.kernels.norm(&self.kernels.last_tokens(hidden)?, &head.norm)?;
        self.gather_columns(
            self.stage.model.vocab,
            |rank| rank.vocab.len(),
            |width| self.kernels.matmul(&input, &head.projection, Epilogue::Logits, width),
        )
    }
}
