//! The recurrent states of a stage's linear-attention layers, for some rows.

use crynux_protocol::description::LinearAttention;
use tch::{Kind, Tensor};

use super::stage::Stage;
use crate::error::Result;

/// Neighbouring layers of one size share a block of each kind, so that they are copied at once.
pub struct RecurrentStates {
    blocks: Vec<Tensor>,
    layers: Vec<RecurrentState>,
}

/// One layer's views of the blocks.
pub struct RecurrentState {
    /// `[rows, channels, taps]`: the convolution's latest inputs.
    pub conv_state: Tensor,
    /// `[rows, value_heads, key_dim, value_dim]`, in float32.
    pub recurrent_state: Tensor,
}

impl RecurrentStates {
    /// The state before any token.
    pub fn new(stage: &Stage, rows: usize) -> Result<Self> {
        let mut states = Self { blocks: Vec::new(), layers: Vec::new() };
        let sizes = Vec::from_iter(stage.linear_layers().map(|layer| layer.sizes));
        for run in sizes.chunk_by(|a, b| a == b) {
            let zeros = |shape: &[usize], kind| {
                let shape = [run.len(), rows].into_iter().chain(shape.iter().copied());
                let shape: Vec<_> = shape.map(|size| size as i64).collect();
                Tensor::f_zeros(shape, (kind, stage.device.torch()))
            };
            let LinearAttention { key_heads, value_heads, key_dim, value_dim, taps, .. } = run[0];
            let channels = 2 * key_heads * key_dim + value_heads * value_dim;
            let conv_state = zeros(&[channels, taps], stage.kind)?;
            let recurrent_state = zeros(&[value_heads, key_dim, value_dim], Kind::Float)?;
            let layers = conv_state.f_unbind(0)?.into_iter().zip(recurrent_state.f_unbind(0)?);
            states.layers.extend(layers.map(|(conv_state, recurrent_state)| RecurrentState {
                conv_state,
                recurrent_state,
            }));
            states.blocks.extend([conv_state, recurrent_state]);
        }
        Ok(states)
    }

    pub fn of(&self, slot: usize) -> RecurrentState {
        let RecurrentState { conv_state, recurrent_state } = &self.layers[slot];
        RecurrentState {
            conv_state: conv_state.shallow_clone(),
            recurrent_state: recurrent_state.shallow_clone(),
        }
    }

    /// Shares the tensors' memory.
    pub fn shallow_clone(&self) -> Self {
        Self {
            blocks: self.blocks.iter().map(Tensor::shallow_clone).collect(),
            layers: (0..self.layers.len()).map(|slot| self.of(slot)).collect(),
        }
    }

    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        let mut pairs = self.blocks.iter_mut().zip(&source.blocks);
        Ok(pairs.try_for_each(|(block, source)| block.f_copy_(source))?)
    }

    /// Gives each row the state of its parent, a layer at a time so that little is copied aside.
    pub fn reorder(&mut self, parents: &Tensor) -> Result<()> {
        for part in self
            .layers
            .iter_mut()
            .flat_map(|state| [&mut state.conv_state, &mut state.recurrent_state])
        {
            part.f_copy_(&part.f_index_select(0, parents)?)?;
        }
        Ok(())
    }
}
