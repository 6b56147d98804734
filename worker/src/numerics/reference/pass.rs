//! The decoder's blocks, for one pass over one task.

use tch::{Kind, Tensor};

use super::attention::Heads;
use super::fused::{NORMED_HEAD_DIM, Normalized};
use super::ops::{Rotation, activate, normalize, project};
use super::stage::{Affine, Qkv, Stage};
use crate::collective::Group;
use crate::decoder::{Blocks, forward};
use crate::error::{Error, Result};

/// The tokens of a pass. Every row is at the same positions.
pub struct Input {
    /// `[rows, positions]`. Only the first stage reads the values.
    pub tokens: Tensor,
    pub positions: Tensor,
    /// The task's [`super::attention::Cache::place`].
    pub place: Tensor,
    /// Whether the pass is being captured, where a fork costs the host nothing.
    pub may_branch: bool,
}

/// Attends for a layer, or in a capture leaves a gap for that.
pub type Attend<'a> = &'a mut dyn FnMut(usize, Heads) -> Result<Tensor>;

/// Returns the logits, on a rank that samples.
pub fn run(stage: &Stage, group: &Group, input: &Input, attend: Attend) -> Result<Option<Tensor>> {
    let (rows, length) = input.tokens.size2()?;
    let rotation = stage.frequencies.as_ref();
    let rotation = rotation.map(|known| Rotation::at(&input.positions, known, stage.kind));
    let rotation = rotation.transpose()?;
    forward(&mut Pass { stage, group, input, rows, length, rotation, attend }, &stage.share, group)
}

struct Pass<'a, 'b> {
    stage: &'a Stage,
    group: &'a Group,
    input: &'a Input,
    rows: i64,
    length: i64,
    rotation: Option<Rotation>,
    attend: Attend<'b>,
}

/// `[rows × positions, hidden]`. The last block's output is added with the next norm.
struct Hidden {
    residual: Tensor,
    delta: Option<Tensor>,
}

impl Hidden {
    fn sum(self) -> Result<Tensor> {
        Ok(match &self.delta {
            Some(delta) => self.residual.f_add(delta)?,
            None => self.residual,
        })
    }
}

impl Pass<'_, '_> {
    fn normalize(&self, hidden: Hidden, scale: &Affine) -> Result<Normalized> {
        if let Some(fused) = &self.stage.fused
            && let Some(done) =
                fused.add_and_normalize(&hidden.residual, &hidden.delta, &scale.weight, &None)?
        {
            return Ok(done);
        }
        let sum = hidden.sum()?;
        Ok(Normalized { output: normalize(&sum, self.stage.model.norm, scale)?, sum })
    }

    fn project_each<const N: usize>(
        &self,
        input: &Tensor,
        matrices: [&Affine; N],
    ) -> Result<[Tensor; N]> {
        exactly(match self.stage.branches.as_ref().filter(|_| self.input.may_branch) {
            Some(branches) => branches.project(input, matrices)?,
            None => {
                matrices.into_iter().map(|matrix| project(input, matrix)).collect::<Result<_>>()?
            }
        })
    }

    fn heads(&self, index: usize, input: &Tensor) -> Result<Heads> {
        let (model, layer) = (&self.stage.model, &self.stage.layers[index]);
        let mut qkv = match &layer.qkv {
            Qkv::Separate(matrices) => self.project_each(input, matrices.each_ref())?,
            Qkv::Joined(all) => exactly(project(input, all)?.f_chunk(3, 1)?)?,
        };
        for flat in &mut qkv {
            *flat = flat.f_view([self.rows, self.length, -1, model.head_dim as i64])?;
        }
        let fused = self.stage.fused.as_ref().zip(self.rotation.as_ref());
        let mut norms = layer.head_norms.as_ref();
        if fused.is_none() || model.head_dim != NORMED_HEAD_DIM {
            for (heads, scale) in qkv.iter_mut().zip(norms.take().into_iter().flatten()) {
                *heads = normalize(heads, model.norm, scale)?;
            }
        }
        if let Some((fused, rotation)) = fused {
            let scales = norms.map(|norms| norms.each_ref().map(|norm| &norm.weight));
            fused.rotate_and_store(&qkv, scales, rotation, &self.input.place, index)?;
            return Ok(Heads { query: qkv[0].f_transpose(1, 2)?, unstored: None });
        }
        let rotated = |heads: &Tensor| match &self.rotation {
            Some(rotation) => rotation.apply(&heads.f_transpose(1, 2)?),
            None => Ok(heads.f_transpose(1, 2)?),
        };
        let unstored = Some([rotated(&qkv[1])?, qkv[2].f_transpose(1, 2)?]);
        Ok(Heads { query: rotated(&qkv[0])?, unstored })
    }

    fn gated(&self, input: &Tensor, gate: &Affine, up: &Affine) -> Result<Tensor> {
        let [mut gate, up] = self.project_each(input, [gate, up])?;
        match &self.stage.fused {
            Some(fused) if fused.gate_by_silu(&mut gate, &up)? => Ok(gate),
            _ => Ok(activate(&gate, self.stage.model.activation)?.f_mul(&up)?),
        }
    }

    /// A product whose inputs are spread over the ranks, if the layer is.
    fn project_and_sum(&self, input: &Tensor, matrix: &Affine) -> Result<Tensor> {
        if !self.stage.sharded {
            return project(input, matrix);
        }
        let mut sum = input.f_mm(&matrix.weight)?;
        self.group.all_reduce(&mut sum)?;
        Ok(match &matrix.bias {
            Some(bias) => sum.f_add(bias)?,
            None => sum,
        })
    }
}

fn exactly<const N: usize>(tensors: Vec<Tensor>) -> Result<[Tensor; N]> {
    tensors.try_into().map_err(|_| Error::fault(format!("expected {N} tensors")))
}

impl Blocks for Pass<'_, '_> {
    type Hidden = Hidden;

    fn embed(&mut self) -> Result<Hidden> {
        let look_up = |table, indices| Tensor::f_embedding(table, indices, -1, false, false);
        let table = self.stage.embedding.as_ref();
        let table = table.ok_or_else(|| Error::fault("the first stage has no embedding"))?;
        let mut hidden = look_up(table, &self.input.tokens)?;
        if let Some(table) = &self.stage.position_embedding {
            hidden = hidden.f_add(&look_up(table, &self.input.positions)?)?;
        }
        Ok(Hidden { residual: hidden.f_flatten(0, 1)?, delta: None })
    }

    fn receive(&mut self, from: usize) -> Result<Hidden> {
        let shape = [self.rows * self.length, self.stage.model.hidden as i64];
        let mut residual = Tensor::f_empty(shape, self.stage.options())?;
        self.group.receive(&mut residual, from)?;
        Ok(Hidden { residual, delta: None })
    }

    fn attention(&mut self, index: usize, hidden: Hidden) -> Result<Hidden> {
        let layer = &self.stage.layers[index];
        let Normalized { sum, output } = self.normalize(hidden, &layer.attention_norm)?;
        let heads = self.heads(index, &output)?;
        let attended = (self.attend)(index, heads)?.f_transpose(1, 2)?.f_contiguous()?;
        let attended = attended.f_view([self.rows * self.length, -1])?;
        Ok(Hidden { residual: sum, delta: Some(self.project_and_sum(&attended, &layer.output)?) })
    }

    fn mlp(&mut self, index: usize, hidden: Hidden) -> Result<Hidden> {
        let layer = &self.stage.layers[index];
        let Normalized { sum, output } = self.normalize(hidden, &layer.mlp_norm)?;
        let inner = match &layer.gate {
            Some(gate) => self.gated(&output, gate, &layer.up)?,
            None => activate(&project(&output, &layer.up)?, self.stage.model.activation)?,
        };
        Ok(Hidden { residual: sum, delta: Some(self.project_and_sum(&inner, &layer.down)?) })
    }

    fn send(&mut self, hidden: Hidden, to: usize) -> Result<()> {
        self.group.send(&hidden.sum()?, to)
    }

    fn head(&mut self, hidden: Hidden) -> Result<Tensor> {
        let head = self.stage.head.as_ref();
        let head = head.ok_or_else(|| Error::fault("the last stage has no head"))?;
        // All positions, although one is used: on a card a mean's order depends on their number.
        let all = self.normalize(hidden, &head.norm)?.output;
        let last = all.f_view([self.rows, self.length, -1])?.f_select(1, self.length - 1)?;
        let mut logits = project(&last, &head.projection)?;
        if self.stage.share.vocab.len() < self.stage.model.vocab {
            logits = self.group.all_gather(&logits)?.f_transpose(0, 1)?.f_flatten(1, 2)?;
        }
        Ok(logits.f_to_kind(Kind::Float)?)
    }
}
