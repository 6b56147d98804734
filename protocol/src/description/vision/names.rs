//! Each kind of tower's modules, with the names and shapes that checkpoints give them.

use super::ModuleScope::{self, Block, Deep, Input, Output};
use super::Role::{self, *};
use super::{Gemma4Tower, PixtralTower, TowerKind, Vision};
use crate::description::NormKind;

/// A module within its scope: role, name, shape and whether it has a bias.
type Entry = (Role, &'static str, Vec<usize>, bool);
/// The prefix of a scope's names, and its modules.
type Entries = (String, Vec<Entry>);

impl Vision {
    pub(super) fn entries(&self, scope: ModuleScope) -> Entries {
        match self.design {
            TowerKind::Tiled { side } => self.idefics3(scope, side),
            TowerKind::Siglip { side } => self.gemma3(scope, side),
            TowerKind::Windowed { .. } => self.qwen(scope, None),
            TowerKind::Interpolated { side, .. } => self.qwen(scope, Some(side)),
            TowerKind::Gemma4(tower) => self.gemma4(scope, tower),
            TowerKind::Pixtral(tower) => self.pixtral(scope, tower),
        }
    }

    fn idefics3(&self, scope: ModuleScope, side: usize) -> Entries {
        let projection = "connector.modality_projection.proj";
        let merger = vec![
            self.norm_entry(MlpNorm, "vision_model.post_layernorm", self.hidden),
            unbiased(Down, projection, self.merged_width(), self.output),
        ];
        self.siglip(scope, "vision_model", side).unwrap_or((String::new(), merger))
    }

    fn gemma3(&self, scope: ModuleScope, side: usize) -> Entries {
        let Self { hidden, output, .. } = *self;
        let projection = "multi_modal_projector.mm_input_projection_weight";
        let merger = vec![
            self.norm_entry(MlpNorm, "vision_tower.vision_model.post_layernorm", hidden),
            (PooledNorm, "multi_modal_projector.mm_soft_emb_norm", vec![hidden], false),
            (Projection, projection, vec![hidden, output], false),
        ];
        self.siglip(scope, "vision_tower.vision_model", side).unwrap_or((String::new(), merger))
    }

    /// `None` for the merger, which is not SigLIP's own.
    fn siglip(&self, scope: ModuleScope, root: &str, side: usize) -> Option<Entries> {
        let Self { hidden, intermediate, patch, .. } = *self;
        match scope {
            Input => Some((
                format!("{root}.embeddings."),
                vec![
                    (Patches, "patch_embedding", vec![hidden, 3, patch, patch], true),
                    (Positions, "position_embedding", vec![side * side, hidden], false),
                ],
            )),
            Block(index) => Some((
                format!("{root}.encoder.layers.{index}."),
                vec![
                    self.norm_entry(AttentionNorm, "layer_norm1", hidden),
                    linear(Query, "self_attn.q_proj", hidden, hidden),
                    linear(Key, "self_attn.k_proj", hidden, hidden),
                    linear(Value, "self_attn.v_proj", hidden, hidden),
                    linear(AttentionOutput, "self_attn.out_proj", hidden, hidden),
                    self.norm_entry(MlpNorm, "layer_norm2", hidden),
                    linear(Up, "mlp.fc1", hidden, intermediate),
                    linear(Down, "mlp.fc2", intermediate, hidden),
                ],
            )),
            Deep(_) | Output => None,
        }
    }

    /// Qwen2.5-VL's has no table of positions, and so no `side`.
    fn qwen(&self, scope: ModuleScope, side: Option<usize>) -> Entries {
        let Self { hidden, intermediate, frames, patch, .. } = *self;
        let merger = |normed| {
            let [norm, up, down] = match side {
                Some(_) => ["norm", "linear_fc1", "linear_fc2"],
                None => ["ln_q", "mlp.0", "mlp.2"],
            };
            let merged = self.merged_width();
            let norm = self.norm_entry(MlpNorm, norm, normed);
            vec![norm, linear(Up, up, merged, merged), linear(Down, down, merged, self.output)]
        };
        match scope {
            Input => {
                let shape = vec![hidden, 3, frames, patch, patch];
                let mut entries = vec![(Patches, "patch_embed.proj", shape, side.is_some())];
                entries
                    .extend(side.map(|it| (Positions, "pos_embed", vec![it * it, hidden], false)));
                ("visual.".into(), entries)
            }
            Block(index) => {
                let mut entries = vec![
                    self.norm_entry(AttentionNorm, "norm1", hidden),
                    linear(QueryKeyValue, "attn.qkv", hidden, 3 * hidden),
                    linear(AttentionOutput, "attn.proj", hidden, hidden),
                    self.norm_entry(MlpNorm, "norm2", hidden),
                ];
                let (gate, up, down) = match side {
                    Some(_) => (None, "mlp.linear_fc1", "mlp.linear_fc2"),
                    None => (Some("mlp.gate_proj"), "mlp.up_proj", "mlp.down_proj"),
                };
                entries.extend(gate.map(|gate| linear(Gate, gate, hidden, intermediate)));
                entries.push(linear(Up, up, hidden, intermediate));
                entries.push(linear(Down, down, intermediate, hidden));
                (format!("visual.blocks.{index}."), entries)
            }
            // A deep merger normalises a token's patches together.
            Deep(index) => {
                (format!("visual.deepstack_merger_list.{index}."), merger(self.merged_width()))
            }
            Output => ("visual.merger.".into(), merger(hidden)),
        }
    }

    fn gemma4(&self, scope: ModuleScope, tower: Gemma4Tower) -> Entries {
        let Self { hidden, intermediate, patch, .. } = *self;
        let table = vec![2, tower.positions, hidden];
        match scope {
            Input => (
                "vision_tower.patch_embedder.".into(),
                vec![
                    unbiased(Patches, "input_proj", 3 * patch * patch, hidden),
                    (AxisPositions, "position_embedding_table", table, false),
                ],
            ),
            Block(index) => (
                format!("vision_tower.encoder.layers.{index}."),
                vec![
                    self.norm_entry(AttentionNorm, "input_layernorm", hidden),
                    unbiased(Query, "self_attn.q_proj.linear", hidden, hidden),
                    unbiased(Key, "self_attn.k_proj.linear", hidden, hidden),
                    unbiased(Value, "self_attn.v_proj.linear", hidden, hidden),
                    self.norm_entry(QueryNorm, "self_attn.q_norm", self.head_dim()),
                    self.norm_entry(KeyNorm, "self_attn.k_norm", self.head_dim()),
                    unbiased(AttentionOutput, "self_attn.o_proj.linear", hidden, hidden),
                    self.norm_entry(AttentionResultNorm, "post_attention_layernorm", hidden),
                    self.norm_entry(MlpNorm, "pre_feedforward_layernorm", hidden),
                    unbiased(Gate, "mlp.gate_proj.linear", hidden, intermediate),
                    unbiased(Up, "mlp.up_proj.linear", hidden, intermediate),
                    unbiased(Down, "mlp.down_proj.linear", intermediate, hidden),
                    self.norm_entry(MlpResultNorm, "post_feedforward_layernorm", hidden),
                ],
            ),
            Deep(_) | Output => {
                let mut entries =
                    vec![unbiased(Down, "embed_vision.embedding_projection", hidden, self.output)];
                if tower.standardizes {
                    entries.push((PooledBias, "vision_tower.std_bias", vec![hidden], false));
                    entries.push((PooledScale, "vision_tower.std_scale", vec![hidden], false));
                }
                (String::new(), entries)
            }
        }
    }

    fn pixtral(&self, scope: ModuleScope, tower: PixtralTower) -> Entries {
        let Self { hidden, intermediate, patch, output, .. } = *self;
        match scope {
            Input => (
                "vision_tower.".into(),
                vec![
                    (Patches, "patch_conv", vec![hidden, 3, patch, patch], false),
                    self.norm_entry(InputNorm, "ln_pre", hidden),
                ],
            ),
            Block(index) => (
                format!("vision_tower.transformer.layers.{index}."),
                vec![
                    self.norm_entry(AttentionNorm, "attention_norm", hidden),
                    unbiased(Query, "attention.q_proj", hidden, hidden),
                    unbiased(Key, "attention.k_proj", hidden, hidden),
                    unbiased(Value, "attention.v_proj", hidden, hidden),
                    unbiased(AttentionOutput, "attention.o_proj", hidden, hidden),
                    self.norm_entry(MlpNorm, "ffn_norm", hidden),
                    unbiased(Gate, "feed_forward.gate_proj", hidden, intermediate),
                    unbiased(Up, "feed_forward.up_proj", hidden, intermediate),
                    unbiased(Down, "feed_forward.down_proj", intermediate, hidden),
                ],
            ),
            Deep(_) | Output => (
                "multi_modal_projector.".into(),
                vec![
                    self.norm_entry(MlpNorm, "norm", hidden),
                    unbiased(
                        PatchMerger,
                        "patch_merger.merging_layer",
                        self.merged_width(),
                        hidden,
                    ),
                    (Up, "linear_1", vec![output, hidden], tower.has_projector_bias),
                    (Down, "linear_2", vec![output, output], tower.has_projector_bias),
                ],
            ),
        }
    }

    /// The width of a token's patches, side by side.
    fn merged_width(&self) -> usize {
        self.hidden * self.merge * self.merge
    }

    fn norm_entry(&self, role: Role, name: &'static str, size: usize) -> Entry {
        (role, name, vec![size], self.norm.kind == NormKind::Layer)
    }
}

fn linear(role: Role, name: &'static str, inputs: usize, outputs: usize) -> Entry {
    (role, name, vec![outputs, inputs], true)
}

fn unbiased(role: Role, name: &'static str, inputs: usize, outputs: usize) -> Entry {
    (role, name, vec![outputs, inputs], false)
}
