//! A decode step as CUDA graphs, with a gap for each layer's attention.
//!
//! The graphs hold no task's address, so every task with the same number of rows replays them.

use tch::{Kind, Tensor};

use super::attention::{Cache, Heads};
use super::pass::{self, Input};
use super::stage::Stage;
use crate::collective::{Group, Traffic};
use crate::error::Result;
use crate::sys::cuda::Stream;
use crate::sys::torch::{Capture, Graph};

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
    /// Runs nothing on the card.
    pub fn capture(stage: &Stage, group: &Group, rows: i64) -> Result<Self> {
        let indices = (Kind::Int64, stage.device.torch());
        let (tokens, place) =
            (Tensor::f_zeros([rows, 1], indices)?, Tensor::f_zeros([3], indices)?);
        let input = Input { tokens, positions: place.f_narrow(0, 0, 1)?, place, may_branch: true };
        let mut recorder = Recorder { group, segments: Vec::new(), open: None };
        let mut gaps = Vec::new();
        recorder.begin()?;
        let logits = pass::run(stage, group, &input, &mut |_, heads| {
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
        cache: &Cache,
    ) -> Result<Option<Tensor>> {
        if stage.share.embeds {
            self.input.tokens.f_copy_(tokens)?;
        }
        stream.write(&self.input.place, 0, &cache.place())?;
        for (layer, (graph, traffic)) in self.segments.iter().enumerate() {
            group.before_replay(traffic)?;
            graph.replay()?;
            if let Some(gap) = self.gaps.get_mut(layer) {
                gap.attended.f_copy_(&cache.attend(stage, layer, &gap.heads)?)?;
            }
        }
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
