//! A decode step as CUDA graphs, with a graph break for each attention over the cache.
//!
//! The graphs hold no task's address, so every task of one [`GraphKey`] replays them. Linear layers
//! run inside them, on states that a task copies in and out.

use tch::{Kind, Tensor};

use super::kv_cache::{AttentionInput, CACHE_INFO_LEN, KvCache};
use super::pass::{self, Input, Phase};
use super::recurrent_states::RecurrentStates;
use super::stage::Stage;
use crate::collective::{CapturedCollectives, Group};
use crate::error::Result;
use crate::sys::cuda::Stream;
use crate::sys::torch::{Capture, Graph};

/// What tasks must have in common to replay the same graphs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct GraphKey {
    pub rows: i64,
    pub uses_long_rope: bool,
}

pub struct DecodeGraphs {
    input: Input,
    /// There is one more segment than there are graph breaks.
    segments: Vec<(Graph, CapturedCollectives)>,
    graph_breaks: Vec<GraphBreak>,
    logits: Option<Tensor>,
}

/// What one graph leaves for attention, and where the next expects its result.
struct GraphBreak {
    heads: AttentionInput,
    attended: Tensor,
}

impl DecodeGraphs {
    /// Captures the step without running it.
    pub fn capture(stage: &Stage, group: &Group, key: GraphKey) -> Result<Self> {
        let indices = (Kind::Int64, stage.device.torch());
        let tokens = Tensor::f_zeros([key.rows, 1], indices)?;
        let cache_info = Tensor::f_zeros([CACHE_INFO_LEN as i64], indices)?;
        let states = RecurrentStates::new(stage, key.rows as usize)?;
        stage.linear_layers().try_for_each(|linear| linear.warm_up(&states))?;
        if stage.model.has_experts() || stage.model.bitsandbytes.is_some() {
            // Gathered experts and dequantised matrices are large, and a capture cannot reclaim
            // what a prefill left cached.
            stage.device.release_cached_memory()?;
        }
        let input = Input::step(Phase::Captured, tokens, cache_info, key.uses_long_rope, states)?;
        let mut capture = SegmentCapture { group, segments: Vec::new(), open: None };
        let mut graph_breaks = Vec::new();
        capture.begin()?;
        let logits = pass::run(stage, group, &input, &mut |heads| {
            capture.end()?;
            let attended = Tensor::f_empty(heads.query.size(), stage.options())?;
            graph_breaks.push(GraphBreak { heads, attended: attended.shallow_clone() });
            capture.begin()?;
            Ok(attended)
        })?;
        capture.end()?;
        Ok(Self { input, segments: capture.segments, graph_breaks, logits })
    }

    /// The logits last until the next replay.
    pub fn replay(
        &mut self,
        stage: &Stage,
        stream: Stream,
        group: &Group,
        tokens: &Tensor,
        cache: &mut KvCache,
    ) -> Result<Option<Tensor>> {
        if stage.shard.embeds {
            self.input.tokens.f_copy_(tokens)?;
        }
        stream.write(&self.input.cache_info, 0, &cache.cache_info())?;
        self.input.states.copy_from(&cache.states)?;
        for (index, (graph, collectives)) in self.segments.iter().enumerate() {
            group.before_replay(collectives)?;
            graph.replay()?;
            if let Some(graph_break) = self.graph_breaks.get_mut(index) {
                graph_break.attended.f_copy_(&cache.attend(stage, &graph_break.heads)?)?;
            }
        }
        cache.states.copy_from(&self.input.states)?;
        Ok(self.logits.as_ref().map(Tensor::shallow_clone))
    }
}

struct SegmentCapture<'a> {
    group: &'a Group,
    /// Declared before `segments`, so that a failed capture ends before any graph is destroyed.
    open: Option<Capture>,
    segments: Vec<(Graph, CapturedCollectives)>,
}

impl SegmentCapture<'_> {
    fn begin(&mut self) -> Result<()> {
        self.open = Some(self.group.begin_capture(self.segments.first().map(|(graph, _)| graph))?);
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        if let Some(capture) = self.open.take() {
            self.segments.push(self.group.end_capture(capture)?);
        }
        Ok(())
    }
}
