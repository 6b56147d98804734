//! The decoder's blocks, for one pass over one task.

use crynux_protocol::plan::Transformers;
use tch::{Kind, Tensor};

use super::fused::Normalized;
use super::images::PrefillImages;
use super::kv_cache::{AttentionInput, CACHE_INFO_LEN};
use super::layer::{FeedForward, Mixer};
use super::parallel::ParallelMatmul;
use super::recurrent_states::RecurrentStates;
use super::rope::CosSin;
use super::stage::Stage;
use crate::collective::Group;
use crate::decoder::{Blocks, forward};
use crate::error::{Error, Result};
use crate::nn::{WeightAndBias, normalize, project};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Prefill,
    Decode,
    /// A decode step that is being captured. The host may read nothing that it computes.
    Captured,
}

/// The tokens of a pass. Every row is at the same positions.
pub struct Input {
    pub phase: Phase,
    /// `[rows, positions]`. Only the first stage reads the values.
    pub tokens: Tensor,
    pub positions: Tensor,
    /// The task's [`super::kv_cache::KvCache::cache_info`].
    pub cache_info: Tensor,
    /// Whether the job uses LongRoPE's long factors.
    pub uses_long_rope: bool,
    /// The pass advances these in place.
    pub states: RecurrentStates,
    pub images: Option<PrefillImages>,
}

impl Input {
    /// The input of a decode step: one token per row, at the position that ends `cache_info`.
    pub fn step(
        phase: Phase,
        tokens: Tensor,
        cache_info: Tensor,
        uses_long_rope: bool,
        states: RecurrentStates,
    ) -> Result<Self> {
        let positions = cache_info.f_narrow(0, CACHE_INFO_LEN as i64 - 1, 1)?;
        Ok(Self { phase, tokens, positions, cache_info, uses_long_rope, states, images: None })
    }
}

/// Attends for a layer, or in a capture breaks the graph for that.
pub type Attend<'a> = &'a mut dyn FnMut(AttentionInput) -> Result<Tensor>;

/// Returns the logits, on a rank that samples.
pub fn run(stage: &Stage, group: &Group, input: &Input, attend: Attend) -> Result<Option<Tensor>> {
    let (rows, length) = input.tokens.size2()?;
    let side_streams = stage.side_streams.as_ref().filter(|_| input.phase == Phase::Captured);
    let cos_sin = stage.rotaries.iter().map(|rotary| rotary.at(input, stage.kind));
    let mut pass = Pass {
        stage,
        group,
        matmuls: ParallelMatmul { stage, group, side_streams },
        input,
        rows,
        length,
        cos_sin: cos_sin.collect::<Result<_>>()?,
        attend,
    };
    forward(&mut pass, &stage.shard, group)
}

struct Pass<'a, 'b> {
    stage: &'a Stage,
    group: &'a Group,
    matmuls: ParallelMatmul<'a>,
    input: &'a Input,
    rows: i64,
    length: i64,
    /// For each of the model's RoPE settings.
    cos_sin: Vec<CosSin>,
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
    fn normalize(&self, hidden: Hidden, scale: &WeightAndBias) -> Result<Normalized> {
        if let Some(fused) = &self.stage.fused
            && let Some(done) =
                fused.add_and_normalize(&hidden.residual, &hidden.delta, &scale.weight, &None)?
        {
            return Ok(done);
        }
        let sum = hidden.sum()?;
        Ok(Normalized { output: normalize(&sum, self.stage.model.norm, scale)?, sum })
    }

    fn join(
        &self,
        residual: Tensor,
        result: Tensor,
        norm: &Option<WeightAndBias>,
    ) -> Result<Hidden> {
        let delta = match norm {
            Some(scale) => normalize(&result, self.stage.model.norm, scale)?,
            None => result,
        };
        Ok(Hidden { residual, delta: Some(delta) })
    }

    /// Each token's row is on one rank, and the others add zeros to it.
    fn look_up_in_shards(&self, table: &Tensor, tokens: &Tensor) -> Result<Tensor> {
        let rows = tokens.f_sub_scalar(self.stage.shard.vocab.start as i64)?;
        let own = rows.f_clamp(0, table.size2()?.0 - 1)?;
        let is_elsewhere = own.f_ne_tensor(&rows)?.f_unsqueeze(2)?;
        self.matmuls.sum(look_up(table, &own)?.f_masked_fill_(&is_elsewhere, 0)?)
    }

    fn add_deepstack_features(&self, layer: usize, hidden: Hidden) -> Result<Hidden> {
        let deepstack = self.input.images.as_ref().and_then(|images| images.deepstack(layer));
        let Some((tokens, features)) = deepstack else { return Ok(hidden) };
        let sum = hidden.sum()?;
        let enriched = sum.f_index_select(0, tokens)?.f_add(features)?;
        Ok(Hidden { residual: sum.f_index_copy(0, tokens, &enriched)?, delta: None })
    }
}

fn look_up(table: &Tensor, indices: &Tensor) -> Result<Tensor> {
    Ok(Tensor::f_embedding(table, indices, -1, false, false)?)
}

impl Blocks for Pass<'_, '_> {
    type Hidden = Hidden;

    fn embed(&mut self) -> Result<Hidden> {
        let table = self.stage.embedding.as_ref();
        let table = table.ok_or_else(|| Error::fault("the first stage has no embedding"))?;
        let mut tokens = self.input.tokens.shallow_clone();
        for &(token, other) in &self.stage.model.embedded_as {
            tokens = tokens.f_masked_fill(&tokens.f_eq(i64::from(token))?, i64::from(other))?;
        }
        let mut hidden = match table.size2()?.0 < self.stage.model.vocab as i64 {
            true => self.look_up_in_shards(table, &tokens)?,
            false => look_up(table, &tokens)?,
        };
        if let Some(scale) = &self.stage.embedding_scale {
            hidden = hidden.f_mul(scale)?;
        }
        if let Some(images) = &self.input.images {
            images.embed(&mut hidden.f_view([self.rows * self.length, -1])?)?;
        }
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
        let result = match &layer.mixer {
            Mixer::LinearAttention(linear) => linear.run(&self.matmuls, self.input, &output)?,
            Mixer::Attention(attention) => {
                let cos_sin = attention.settings.rope.map(|rope| &self.cos_sin[rope]);
                attention.run(&self.matmuls, self.input, cos_sin, self.attend, &output)?
            }
        };
        self.join(sum, result, &layer.attention_result_norm)
    }

    fn mlp(&mut self, index: usize, hidden: Hidden) -> Result<Hidden> {
        let layer = &self.stage.layers[index];
        let Normalized { sum, output } = self.normalize(hidden, &layer.mlp_norm)?;
        let result = match &layer.feed_forward {
            FeedForward::Dense(mlp) => mlp.run(&self.matmuls, &output)?,
            FeedForward::Sparse(experts) => {
                experts.run(&self.matmuls, self.input.phase, &sum, &output)?
            }
        };
        let mut hidden = self.join(sum, result, &layer.mlp_result_norm)?;
        if let Some(scale) = &layer.output_scale {
            hidden = Hidden { residual: hidden.sum()?.f_mul_(scale)?, delta: None };
        }
        self.add_deepstack_features(index, hidden)
    }

    fn send(&mut self, hidden: Hidden, to: usize) -> Result<()> {
        self.group.send(&hidden.sum()?, to)
    }

    fn head(&mut self, hidden: Hidden) -> Result<Tensor> {
        let head = self.stage.head.as_ref();
        let head = head.ok_or_else(|| Error::fault("the last stage has no head"))?;
        // This normalises all positions, although one is used: on a card a mean's order depends on
        // their number.
        let all = self.normalize(hidden, &head.norm)?.output;
        let last = all.f_view([self.rows, self.length, -1])?.f_narrow(1, self.length - 1, 1)?;
        let is_split = self.stage.shard.vocab.len() < self.stage.model.vocab;
        let mut logits = if is_split && self.stage.transformers == Transformers::V5_19 {
            // Its shard is no parameter, so libtorch multiplies the rows of a prefill as a batch.
            last.f_matmul(&head.projection.weight)?.f_select(1, 0)?
        } else {
            project(&last.f_select(1, 0)?, &head.projection)?
        };
        if is_split {
            logits = self.matmuls.gather(&logits)?;
        }
        if let Some(cap) = self.stage.model.logit_cap {
            logits = logits.f_div_scalar(cap)?.f_tanh()?.f_mul_scalar(cap)?;
        }
        Ok(logits.f_to_kind(Kind::Float)?)
    }
}
