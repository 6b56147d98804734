//! A tower's weights, by their role and by the names that checkpoints give them.

use super::{TowerKind, Vision};
use crate::description::NormKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ModuleScope {
    Input,
    Block(usize),
    /// The merger that follows one of [`Vision::deep_blocks`], by its index in that list.
    Deep(usize),
    /// The merger after the last block.
    Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// The convolution that embeds a patch.
    Patches,
    Positions,
    AttentionNorm,
    Query,
    Key,
    Value,
    QueryKeyValue,
    AttentionOutput,
    /// This and the rest are a block's MLP, or a merger's.
    MlpNorm,
    Gate,
    Up,
    Down,
}

/// A weight, and perhaps a bias for each of its rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    pub scope: ModuleScope,
    pub role: Role,
    name: String,
    shape: Vec<usize>,
    pub has_bias: bool,
}

/// A module within its scope: role, name, shape and whether it has a bias.
type Entry = (Role, &'static str, Vec<usize>, bool);

impl Vision {
    /// Each tensor's name, without the prefix that a checkpoint may put before it, and its shape.
    /// They are those of [`Self::modules`] in order, each bias after its weight.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let mut tensors = Vec::new();
        for Module { name, shape, has_bias, .. } in self.modules() {
            let bias = has_bias.then(|| (format!("{name}.bias"), vec![shape[0]]));
            tensors.push((format!("{name}.weight"), shape));
            tensors.extend(bias);
        }
        tensors
    }

    /// How many of the first [`Self::tensors`] embed the patches.
    pub fn input_tensors(&self) -> usize {
        self.input().iter().map(|&(.., has_bias)| 1 + usize::from(has_bias)).sum()
    }

    pub fn modules(&self) -> Vec<Module> {
        let blocks = (0..self.depth).map(ModuleScope::Block);
        let deep = (0..self.deep_layers()).map(ModuleScope::Deep);
        let scopes =
            [ModuleScope::Input].into_iter().chain(blocks).chain(deep).chain([ModuleScope::Output]);
        let modules = scopes.flat_map(|scope| {
            let entries = match scope {
                ModuleScope::Input => self.input(),
                ModuleScope::Block(_) => self.block(),
                ModuleScope::Deep(_) | ModuleScope::Output => self.merger(scope),
            };
            entries.into_iter().map(move |(role, name, shape, has_bias)| Module {
                scope,
                role,
                name: self.prefix(scope) + name,
                shape,
                has_bias,
            })
        });
        modules.collect()
    }

    fn prefix(&self, scope: ModuleScope) -> String {
        match (&self.design, scope) {
            (TowerKind::Tiled { .. }, ModuleScope::Input) => "vision_model.embeddings.".into(),
            (TowerKind::Tiled { .. }, ModuleScope::Block(index)) => {
                format!("vision_model.encoder.layers.{index}.")
            }
            (TowerKind::Tiled { .. }, _) => String::new(),
            (_, ModuleScope::Input) => "visual.".into(),
            (_, ModuleScope::Block(index)) => format!("visual.blocks.{index}."),
            (_, ModuleScope::Deep(index)) => format!("visual.deepstack_merger_list.{index}."),
            (_, ModuleScope::Output) => "visual.merger.".into(),
        }
    }

    fn input(&self) -> Vec<Entry> {
        let Self { hidden, frames, patch, .. } = *self;
        let table = |name, side| (Role::Positions, name, vec![side * side, hidden], false);
        let video = |has_bias| {
            (Role::Patches, "patch_embed.proj", vec![hidden, 3, frames, patch, patch], has_bias)
        };
        match self.design {
            TowerKind::Tiled { side } => vec![
                (Role::Patches, "patch_embedding", vec![hidden, 3, patch, patch], true),
                table("position_embedding", side),
            ],
            TowerKind::Windowed { .. } => vec![video(false)],
            TowerKind::Interpolated { side, .. } => vec![video(true), table("pos_embed", side)],
        }
    }

    fn block(&self) -> Vec<Entry> {
        let Self { hidden, intermediate, .. } = *self;
        let mut entries = match self.design {
            TowerKind::Tiled { .. } => vec![
                self.norm_entry(Role::AttentionNorm, "layer_norm1", hidden),
                linear(Role::Query, "self_attn.q_proj", hidden, hidden),
                linear(Role::Key, "self_attn.k_proj", hidden, hidden),
                linear(Role::Value, "self_attn.v_proj", hidden, hidden),
                linear(Role::AttentionOutput, "self_attn.out_proj", hidden, hidden),
                self.norm_entry(Role::MlpNorm, "layer_norm2", hidden),
            ],
            TowerKind::Windowed { .. } | TowerKind::Interpolated { .. } => vec![
                self.norm_entry(Role::AttentionNorm, "norm1", hidden),
                linear(Role::QueryKeyValue, "attn.qkv", hidden, 3 * hidden),
                linear(Role::AttentionOutput, "attn.proj", hidden, hidden),
                self.norm_entry(Role::MlpNorm, "norm2", hidden),
            ],
        };
        let (gate, up, down) = match self.design {
            TowerKind::Tiled { .. } => (None, "mlp.fc1", "mlp.fc2"),
            TowerKind::Windowed { .. } => (Some("mlp.gate_proj"), "mlp.up_proj", "mlp.down_proj"),
            TowerKind::Interpolated { .. } => (None, "mlp.linear_fc1", "mlp.linear_fc2"),
        };
        entries.extend(gate.map(|gate| linear(Role::Gate, gate, hidden, intermediate)));
        entries.push(linear(Role::Up, up, hidden, intermediate));
        entries.push(linear(Role::Down, down, intermediate, hidden));
        entries
    }

    fn merger(&self, scope: ModuleScope) -> Vec<Entry> {
        let merged = self.hidden * self.merge * self.merge;
        // A deep merger normalises a token's patches together.
        let normed = if scope == ModuleScope::Output { self.hidden } else { merged };
        let mlp = |norm, up, down| {
            vec![
                self.norm_entry(Role::MlpNorm, norm, normed),
                linear(Role::Up, up, merged, merged),
                linear(Role::Down, down, merged, self.output),
            ]
        };
        match self.design {
            TowerKind::Tiled { .. } => vec![
                self.norm_entry(Role::MlpNorm, "vision_model.post_layernorm", normed),
                (
                    Role::Down,
                    "connector.modality_projection.proj",
                    vec![self.output, merged],
                    false,
                ),
            ],
            TowerKind::Windowed { .. } => mlp("ln_q", "mlp.0", "mlp.2"),
            TowerKind::Interpolated { .. } => mlp("norm", "linear_fc1", "linear_fc2"),
        }
    }

    fn norm_entry(&self, role: Role, name: &'static str, size: usize) -> Entry {
        (role, name, vec![size], self.norm.kind == NormKind::Layer)
    }
}

fn linear(role: Role, name: &'static str, inputs: usize, outputs: usize) -> Entry {
    (role, name, vec![outputs, inputs], true)
}
