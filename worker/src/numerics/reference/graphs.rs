//! A decode step as CUDA graphs, with a gap for each attention over the cache.
//!
//! The graphs hold no task's address, so every task of one [`Shape`] replays them.
//! Linear layers run inside them, on states that a task copies in and out.

use tch::{Kind, Tensor};

use super::kv_cache::{Cache, Heads, PLACE_NUMBERS};
use super::pass::{self, Input, Phase};
use super::recurrent_states::States;
use super::stage::Stage;
use crate::collective::{Group, Traffic};
use crate::error::Result;
use crate::sys::cuda::Stream;
use crate::sys::torch::{Capture, Graph};

/// What tasks must have in common to replay the same graphs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    pub rows: i64,
    pub uses_long_rope: bool,
}

pub struct Recording {
    input: Input,
    /// One more than there are gaps.
    segments: Vec<(Graph, Traffic)>,
    gaps: Vec<Gap>,
    logits: Option<Tensor>,
}

/// What one graph leaves for attention, and where the next expects its result.
struct Gap {
    heads: Heads,
    attended: Tensor,
}

impl Recording {
    /// Runs no step on the card.
    pub fn capture(stage: &Stage, group: &Group, shape: Shape) -> Result<Self> {
        let indices = (Kind::Int64, stage.device.torch());
        let tokens = Tensor::f_zeros([shape.rows, 1], indices)?;
        let place = Tensor::f_zeros([PLACE_NUMBERS as i64], indices)?;
        let states = States::new(stage, shape.rows as usize)?;
        if let Some(linear) = stage.linear_layers().next() {
            linear.rehearse(&states)?;
        }
        if stage.model.experts.is_some() {
            // Gathered experts are large, and a capture cannot reclaim what a prefill left cached.
            stage.device.release_cached_memory()?;
        }
        let input = Input::step(Phase::Captured, tokens, place, shape.uses_long_rope, states)?;
        let mut recorder = Recorder { group, segments: Vec::new(), open: None };
        let mut gaps = Vec::new();
        recorder.begin()?;
        let logits = pass::run(stage, group, &input, &mut |heads| {
            recorder.end()?;
            let attended = Tensor::f_empty(heads.query.size(), stage.options())?;
            gaps.push(Gap { heads, attended: attended.shallow_clone() });
            recorder.begin()?;
            Ok(attended)
        })?;
        recorder.end()?;
        Ok(Self { input, segments: recorder.segments, gaps, logits })
    }

    /// The logits last until the next replay.
    pub fn replay(
        &mut self,
        stage: &Stage,
        stream: Stream,
        group: &Group,
        tokens: &Tensor,
        cache: &mut Cache,
    ) -> Result<Option<Tensor>> {
        if stage.share.embeds {
            self.input.tokens.f_copy_(tokens)?;
        }
        stream.write(&self.input.place, 0, &cache.place())?;
        self.input.states.copy_from(&cache.states)?;
        for (index, (graph, traffic)) in self.segments.iter().enumerate() {
            group.before_replay(traffic)?;
            graph.replay()?;
            if let Some(gap) = self.gaps.get_mut(index) {
                gap.attended.f_copy_(&cache.attend(stage, &gap.heads)?)?;
            }
        }
        cache.states.copy_from(&self.input.states)?;
        Ok(self.logits.as_ref().map(Tensor::shallow_clone))
    }
}

struct Recorder<'a> {
    group: &'a Group,
    /// Before `segments`, so that a failed capture ends before any graph is destroyed.
    open: Option<Capture>,
    segments: Vec<(Graph, Traffic)>,
}

impl Recorder<'_> {
    fn begin(&mut self) -> Result<()> {
        self.open = Some(Capture::begin(self.segments.first().map(|(graph, _)| graph))?);
        self.group.begin_capture();
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        if let Some(capture) = self.open.take() {
            self.segments.push((capture.end()?, self.group.end_capture()));
        }
        Ok(())
    }
}
