//! The decoder's blocks, for one pass over one task.

use tch::{Kind, Tensor};

use super::attention::Heads;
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

impl Pass<'_, '_> {
    fn heads(&self, layer: usize, input: &Tensor) -> Result<Heads> {
        let (model, layer) = (&self.stage.model, &self.stage.layers[layer]);
        let [query, key, value] = match &layer.qkv {
            Qkv::Separate([query, key, value]) => {
                [project(input, query)?, project(input, key)?, project(input, value)?]
            }
            Qkv::Joined(all) => {
                let thirds = project(input, all)?.f_chunk(3, 1)?;
                thirds.try_into().map_err(|_| Error::fault("a joined matrix has no thirds"))?
            }
        };
        let split = |flat: Tensor| flat.f_view([self.rows, self.length, -1, model.head_dim as i64]);
        let prepare = |flat: Tensor, which: usize| {
            let mut heads = split(flat)?;
            if let Some(norms) = &layer.head_norms {
                heads = normalize(&heads, model.norm, &norms[which])?;
            }
            let heads = heads.f_transpose(1, 2)?;
            match &self.rotation {
                Some(rotation) => rotation.apply(&heads),
                None => Ok(heads),
            }
        };
        let value = split(value)?.f_transpose(1, 2)?;
        Ok(Heads { query: prepare(query, 0)?, key: prepare(key, 1)?, value })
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

impl Blocks for Pass<'_, '_> {
    /// `[rows × positions, hidden]`
    type Hidden = Tensor;

    fn embed(&mut self) -> Result<Tensor> {
        let look_up = |table, indices| Tensor::f_embedding(table, indices, -1, false, false);
        let table = self.stage.embedding.as_ref();
        let table = table.ok_or_else(|| Error::fault("the first stage has no embedding"))?;
        let mut hidden = look_up(table, &self.input.tokens)?;
        if let Some(table) = &self.stage.position_embedding {
            hidden = hidden.f_add(&look_up(table, &self.input.positions)?)?;
        }
        Ok(hidden.f_flatten(0, 1)?)
    }

    fn receive(&mut self, from: usize) -> Result<Tensor> {
        let shape = [self.rows * self.length, self.stage.model.hidden as i64];
        let mut hidden = Tensor::f_empty(shape, self.stage.options())?;
        self.group.receive(&mut hidden, from)?;
        Ok(hidden)
    }

    fn attention(&mut self, index: usize, hidden: Tensor) -> Result<Tensor> {
        let layer = &self.stage.layers[index];
        let input = normalize(&hidden, self.stage.model.norm, &layer.attention_norm)?;
        let heads = self.heads(index, &input)?;
        let attended = (self.attend)(index, heads)?.f_transpose(1, 2)?.f_contiguous()?;
        let attended = attended.f_view([self.rows * self.length, -1])?;
        Ok(hidden.f_add(&self.project_and_sum(&attended, &layer.output)?)?)
    }

    fn mlp(&mut self, index: usize, hidden: Tensor) -> Result<Tensor> {
        let (model, layer) = (&self.stage.model, &self.stage.layers[index]);
        let input = normalize(&hidden, model.norm, &layer.mlp_norm)?;
        let up = project(&input, &layer.up)?;
        let inner = match &layer.gate {
            Some(gate) => activate(&project(&input, gate)?, model.activation)?.f_mul(&up)?,
            None => activate(&up, model.activation)?,
        };
        Ok(hidden.f_add(&self.project_and_sum(&inner, &layer.down)?)?)
    }

    fn send(&mut self, hidden: Tensor, to: usize) -> Result<()> {
        self.group.send(&hidden, to)
    }

    fn head(&mut self, hidden: Tensor) -> Result<Tensor> {
        let head = self.stage.head.as_ref();
        let head = head.ok_or_else(|| Error::fault("the last stage has no head"))?;
        // All positions, although one is used: on a card a mean's order depends on their number.
        let all = normalize(&hidden, self.stage.model.norm, &head.norm)?;
        let last = all.f_view([self.rows, self.length, -1])?.f_select(1, self.length - 1)?;
        let mut logits = project(&last, &head.projection)?;
        if self.stage.share.vocab.len() < self.stage.model.vocab {
            logits = self.group.all_gather(&logits)?.f_transpose(0, 1)?.f_flatten(1, 2)?;
        }
        Ok(logits.f_to_kind(Kind::Float)?)
    }
}
