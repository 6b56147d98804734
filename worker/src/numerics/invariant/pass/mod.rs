//! The decoder's blocks: each rank computes its own columns, and an all-gather joins them.

mod feed_forward;

use std::ops::Range;

use crynux_protocol::description::Mixer;
use crynux_protocol::plan::{LayerShard, RankPlan};
use crynux_protocol::step::PAGE_TOKENS;
use tch::Tensor;

use super::backend::{Epilogue, Kernels, NextMatmul, PassOptions, PassOutput};
use super::layer::{Linear, Params};
use super::stage::{InputProjection, Stage};
use crate::collective::{Columns, Group};
use crate::decoder::{Blocks, forward};
use crate::error::{Error, Result};

/// The fewest tokens in a slice of a matmul whose all-gather overlaps the next slice. A quantised
/// matrix is dequantised again for each, so its slices are longer.
const SLICE_TOKENS: usize = 512;
const QUANTIZED_SLICE_TOKENS: usize = 1024;

pub fn run(
    stage: &Stage,
    group: &Group,
    kernels: &impl Kernels,
    options: PassOptions,
) -> Result<Option<PassOutput>> {
    let mut pass = Pass { stage, group, kernels, options, hidden_states: None };
    if options.only_fills_cache {
        return pass.fill_cache().map(|()| None);
    }
    let logits = forward(&mut pass, &stage.shard, group)?;
    Ok(logits.map(|logits| PassOutput { logits, hidden: pass.hidden_states }))
}

struct Pass<'a, K> {
    stage: &'a Stage,
    group: &'a Group,
    kernels: &'a K,
    options: PassOptions<'a>,
    /// See [`PassOutput::hidden`].
    hidden_states: Option<Tensor>,
}

/// A matmul's input, with the norm that comes first if there is one.
type Input<'a> = (&'a Tensor, Option<&'a Params>);

fn next(matrix: &Linear) -> Option<NextMatmul<'_>> {
    Some(NextMatmul { matrix: &matrix.weight, is_gated: false })
}

impl<K: Kernels> Pass<'_, K> {
    /// A matrix of `total` columns, of which each rank computes as many as `width` says.
    fn columns(&self, total: usize, width: impl Fn(&RankPlan) -> usize) -> Columns {
        match &self.stage.peer_shards[..] {
            [alone] => Columns::repeating(width(alone), total),
            all => Columns::new(all.iter().map(width).collect()),
        }
    }

    /// The same for a layer's heads or intermediate range, of which each has `size` columns.
    fn layer_columns(
        &self,
        index: usize,
        size: usize,
        range: impl Fn(&LayerShard) -> &Range<usize>,
    ) -> Columns {
        let total = range(&LayerShard::whole(&self.stage.settings(index))).len() * size;
        self.columns(total, |rank| range(self.stage.layer_shard(rank, index)).len() * size)
    }

    fn hidden_columns(&self) -> Columns {
        self.columns(self.stage.model.hidden, |rank| rank.hidden.len())
    }

    /// `compute` is given the widest part's width, to which the rank's is padded.
    fn gather(
        &self,
        columns: &Columns,
        next: Option<NextMatmul>,
        compute: impl FnOnce(&K, usize) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let compute = |kernels: &K| compute(kernels, columns.widest());
        match columns.ranks() {
            1 => compute(self.kernels),
            _ => self.kernels.gather_columns(self.group, columns, next, compute),
        }
    }

    /// A prompt's chunk is multiplied in slices where that hides their all-gathers.
    fn matmul(
        &self,
        (input, norm): Input,
        (matrix, epilogue): (&Linear, Epilogue),
        columns: &Columns,
        next: Option<NextMatmul>,
    ) -> Result<Tensor> {
        let multiply = |kernels: &K, input: &Tensor, epilogue: Epilogue| match norm {
            Some(norm) => {
                Ok(kernels.norm_matmul((input, norm), matrix, epilogue, columns.widest())?.0)
            }
            None => kernels.matmul(input, matrix, epilogue, columns.widest()),
        };
        let is_quantized = !self.stage.model.formats.is_empty();
        let least = if is_quantized { QUANTIZED_SLICE_TOKENS } else { SLICE_TOKENS };
        let tokens = input.size2()?.0 as usize;
        if tokens < 2 * least || columns.ranks() == 1 || !self.group.overlaps() {
            return self.gather(columns, next, |kernels, _| multiply(kernels, input, epilogue));
        }
        self.group.all_gather_slices(&slices(tokens, least), columns, |rows| {
            let slice = |all: &Tensor| all.f_narrow(0, rows.start as i64, rows.len() as i64);
            match epilogue {
                Epilogue::AddResidual { residual, first_column } => {
                    let epilogue =
                        Epilogue::AddResidual { residual: &slice(residual)?, first_column };
                    multiply(self.kernels, &slice(input)?, epilogue)
                }
                other => multiply(self.kernels, &slice(input)?, other),
            }
        })
    }

    /// Ends a block, whose last step `compute` takes with the epilogue that it is given.
    fn add_result(
        &self,
        residual: &Tensor,
        (norm, factor): (Option<&Params>, Option<&Tensor>),
        compute: impl FnOnce(Epilogue) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let first_column = self.stage.shard.hidden.start;
        match norm {
            Some(norm) => {
                self.kernels.add_norm(residual, &compute(Epilogue::Identity)?, norm, factor)
            }
            None => compute(Epilogue::AddResidual { residual, first_column }),
        }
    }

    /// A matmul of a norm that stays on the rank, and that norm.
    fn project(&self, input: (&Tensor, &Params), matrix: &Linear) -> Result<(Tensor, Tensor)> {
        self.kernels.norm_matmul(input, matrix, Epilogue::Identity, matrix.weight.rows())
    }

    fn attend(&self, index: usize, hidden: &Tensor) -> Result<Tensor> {
        let (layer, mixer) = (&self.stage.layers[index], self.stage.settings(index).mixer);
        let (qkv, _) = self.project((hidden, &layer.attention_norm), &layer.mixer.qkv)?;
        let columns = self.layer_columns(index, mixer.value_dim(), |shard| &shard.heads);
        self.gather(&columns, next(&layer.mixer.output), |kernels, width| match mixer {
            Mixer::Attention(_) => kernels.attention(index, qkv, width),
            Mixer::Linear(_) => kernels.linear_attention(index, qkv, width),
        })
    }

    fn project_input(&self, embeddings: &Tensor, weights: &InputProjection) -> Result<Tensor> {
        let hidden = self.options.hidden;
        let hidden = hidden.ok_or_else(|| Error::fault("the head has no hidden states"))?;
        let halves = [
            self.kernels.norm(embeddings, &weights.embedding_norm)?,
            self.kernels.norm(hidden, &weights.hidden_norm)?,
        ];
        let (input, matrix) = (Tensor::f_cat(&halves, 1)?, &weights.projection);
        let next = self.stage.layers.first().and_then(|layer| next(&layer.mixer.qkv));
        self.matmul((&input, None), (matrix, Epilogue::Identity), &self.hidden_columns(), next)
    }

    /// For a stage that has the whole model.
    fn fill_cache(&mut self) -> Result<()> {
        let (mut hidden, last) = (self.embed()?, self.stage.layers.len() - 1);
        for layer in 0..last {
            self.group.tick()?;
            hidden = self.attention(layer, hidden)?;
            hidden = self.mlp(layer, hidden)?;
        }
        self.attend(last, &hidden).map(drop)
    }

    /// The first matmul after a layer, if it is on this rank.
    fn after(&self, index: usize) -> Option<NextMatmul<'_>> {
        let head = self.stage.head.as_ref().map(|head| &head.projection);
        next(self.stage.layers.get(index + 1).map(|layer| &layer.mixer.qkv).or(head)?)
    }
}

/// Cuts a chunk of whole pages into as many even slices as have `least` tokens.
fn slices(tokens: usize, least: usize) -> Vec<Range<usize>> {
    let (pages, count) = (tokens / PAGE_TOKENS, tokens / least);
    let start = |slice: usize| pages * slice / count * PAGE_TOKENS;
    (0..count).map(|slice| start(slice)..start(slice + 1)).collect()
}

impl<K: Kernels> Blocks for Pass<'_, K> {
    type Hidden = Tensor;

    fn embed(&mut self) -> Result<Tensor> {
        let hidden = self.kernels.embed()?;
        self.options.images.map_or(Ok(()), |images| images.replace_embeddings(&hidden))?;
        match &self.stage.input_projection {
            Some(weights) => self.project_input(&hidden, weights),
            None => Ok(hidden),
        }
    }

    fn receive(&mut self, from: usize) -> Result<Tensor> {
        let mut hidden = self.stage.matrix(self.kernels.tokens(), self.stage.model.hidden)?;
        self.group.receive(&mut hidden, from)?;
        Ok(hidden)
    }

    fn attention(&mut self, index: usize, hidden: Tensor) -> Result<Tensor> {
        let (layer, attended) = (&self.stage.layers[index], self.attend(index, &hidden)?);
        let next = match (&layer.experts, &layer.mlp) {
            (Some(experts), _) => next(&experts.router.matrix),
            (None, mlp) => mlp.as_ref().map(|mlp| NextMatmul {
                matrix: &mlp.up.weight,
                is_gated: self.stage.common.is_gated,
            }),
        };
        self.add_result(&hidden, (layer.result_norms[0].as_ref(), None), |epilogue| {
            self.matmul(
                (&attended, None),
                (&layer.mixer.output, epilogue),
                &self.hidden_columns(),
                next,
            )
        })
    }

    fn mlp(&mut self, index: usize, hidden: Tensor) -> Result<Tensor> {
        let layer = &self.stage.layers[index];
        let ending = (layer.result_norms[1].as_ref(), layer.output_scale.as_ref());
        let hidden = self.add_result(&hidden, ending, |epilogue| match &layer.experts {
            Some(experts) => self.run_experts(index, &hidden, experts, epilogue),
            None => self.run_mlp(index, &hidden, epilogue, self.after(index)),
        })?;
        self.options.images.map_or(Ok(()), |images| images.add_after(index, &hidden))?;
        Ok(hidden)
    }

    fn send(&mut self, hidden: Tensor, to: usize) -> Result<()> {
        self.group.send(&hidden, to)
    }

    fn head(&mut self, hidden: Tensor) -> Result<Tensor> {
        let head = self.stage.head.as_ref();
        let head = head.ok_or_else(|| Error::fault("the last stage has no head"))?;
        if self.stage.gives_hidden_states() {
            self.hidden_states = Some(self.kernels.norm(&hidden, &head.norm)?);
        }
        let input = (&self.kernels.last_tokens(hidden)?, Some(&head.norm));
        let columns = self.columns(self.stage.model.vocab, |rank| rank.vocab.len());
        self.matmul(input, (&head.projection, Epilogue::Logits), &columns, None)
    }
}
