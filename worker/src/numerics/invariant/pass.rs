//! The decoder's blocks: each rank computes its own columns, and an all-gather joins them.

use crynux_protocol::plan::RankPlan;
use tch::Tensor;

use super::backend::{Kernels, Then};
use super::stage::{Affine, Stage};
use crate::collective::Group;
use crate::decoder::{Blocks, forward};
use crate::error::{Error, Result};

/// Returns the logits, on a rank that samples.
pub fn run(stage: &Stage, group: &Group, kernels: &impl Kernels) -> Result<Option<Tensor>> {
    forward(&mut Pass { stage, group, kernels }, &stage.share, group)
}

struct Pass<'a, K> {
    stage: &'a Stage,
    group: &'a Group,
    kernels: &'a K,
}

impl<K: Kernels> Pass<'_, K> {
    /// A matrix of `total` columns, of which each rank computes as many as `columns` says. All
    /// parts are padded to the widest, which is the width that `compute` is given.
    fn joined(
        &self,
        total: usize,
        columns: impl Fn(&RankPlan) -> usize,
        compute: impl FnOnce(usize) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let widths: Vec<usize> = self.stage.partners.iter().map(columns).collect();
        let widest = widths.iter().copied().max().unwrap_or(total);
        let part = compute(widest)?;
        if widest == total {
            return Ok(part);
        }
        let tokens = part.size2()?.0;
        let total = total as i64;
        if widths.len() == 1 {
            // A shard that is being timed alone stands in for its partners too.
            let copies = part.f_repeat([1, (total + widest as i64 - 1) / widest as i64])?;
            return Ok(copies.f_narrow(1, 0, total)?.f_contiguous()?);
        }
        let parts = self.group.all_gather(&part)?;
        // One token's parts are in place already, unless there is padding between them.
        if tokens == 1 && widths[..widths.len() - 1].iter().all(|&width| width == widest) {
            return Ok(parts.f_view([-1])?.f_narrow(0, 0, total)?.f_view([1, total])?);
        }
        let parts = parts.f_unbind(0)?.into_iter().zip(widths);
        let parts = parts.map(|(part, width)| Ok(part.f_narrow(1, 0, width as i64)?));
        Ok(Tensor::f_cat(&parts.collect::<Result<Vec<_>>>()?, 1)?)
    }

    fn add_product(&self, residual: &Tensor, input: &Tensor, matrix: &Affine) -> Result<Tensor> {
        let then = Then::AddTo { residual, first_column: self.stage.share.hidden.start };
        let product = |width| self.kernels.product(input, matrix, then, width);
        self.joined(self.stage.model.hidden, |rank| rank.hidden.len(), product)
    }
}

impl<K: Kernels> Blocks for Pass<'_, K> {
    type Hidden = Tensor;

    fn embed(&mut self) -> Result<Tensor> {
        self.kernels.embed()
    }

    fn receive(&mut self, from: usize) -> Result<Tensor> {
        let mut hidden = self.stage.matrix(self.kernels.tokens(), self.stage.model.hidden)?;
        self.group.receive(&mut hidden, from)?;
        Ok(hidden)
    }

    fn attention(&mut self, index: usize, hidden: Tensor) -> Result<Tensor> {
        let (model, layer) = (&self.stage.model, &self.stage.layers[index]);
        let input = self.kernels.norm(&hidden, &layer.attention_norm)?;
        let outputs = layer.qkv.weight.size2()?.0 as usize;
        let qkv = self.kernels.product(&input, &layer.qkv, Then::Keep, outputs)?;
        let attended = self.joined(
            model.heads * model.head_dim,
            |rank| rank.heads.len() * model.head_dim,
            |width| self.kernels.attend(index, qkv, width),
        )?;
        self.add_product(&hidden, &attended, &layer.output)
    }

    fn mlp(&mut self, index: usize, hidden: Tensor) -> Result<Tensor> {
        let layer = &self.stage.layers[index];
        let input = self.kernels.norm(&hidden, &layer.mlp_norm)?;
        let inner = self.joined(
            self.stage.model.intermediate,
            |rank| rank.intermediate.len(),
            |width| self.kernels.product(&input, &layer.up, Then::Activate, width),
        )?;
        self.add_product(&hidden, &inner, &layer.down)
    }

    fn send(&mut self, hidden: Tensor, to: usize) -> Result<()> {
        self.group.send(&hidden, to)
    }

    fn head(&mut self, hidden: Tensor) -> Result<Tensor> {
        let head = self.stage.head.as_ref();
        let head = head.ok_or_else(|| Error::fault("the last stage has no head"))?;
        let input = self.kernels.norm(&self.kernels.last(hidden)?, &head.norm)?;
        self.joined(
            self.stage.model.vocab,
            |rank| rank.vocab.len(),
            |width| self.kernels.product(&input, &head.projection, Then::Logits, width),
        )
    }
}
