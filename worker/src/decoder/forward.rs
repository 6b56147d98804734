//! The decoder's forward pass over one stage's layers.

use crynux_protocol::plan::RankPlan;
use tch::Tensor;

use crate::collective::Group;
use crate::error::Result;

/// One pass over some tokens, in whole blocks. Each block does its own norm, collectives and
/// residual sum.
pub trait Blocks {
    /// The residual stream.
    type Hidden;

    fn embed(&mut self) -> Result<Self::Hidden>;
    fn receive(&mut self, from: usize) -> Result<Self::Hidden>;
    /// `layer` counts from the first of the stage.
    fn attention(&mut self, layer: usize, hidden: Self::Hidden) -> Result<Self::Hidden>;
    fn mlp(&mut self, layer: usize, hidden: Self::Hidden) -> Result<Self::Hidden>;
    fn send(&mut self, hidden: Self::Hidden, to: usize) -> Result<()>;
    /// The float32 logits of each row's last position.
    fn head(&mut self, hidden: Self::Hidden) -> Result<Tensor>;
}

/// Runs a rank's stage, and returns the logits if it is the last.
pub fn forward(
    blocks: &mut impl Blocks,
    stage: &RankPlan,
    group: &Group,
) -> Result<Option<Tensor>> {
    let mut hidden =
        if stage.embeds { blocks.embed()? } else { blocks.receive(group.rank() - 1)? };
    for layer in 0..stage.layers.len() {
        group.tick()?;
        hidden = blocks.attention(layer, hidden)?;
        hidden = blocks.mlp(layer, hidden)?;
    }
    if stage.samples {
        return blocks.head(hidden).map(Some);
    }
    blocks.send(hidden, group.rank() + 1).map(|()| None)
}
