//! The tower's blocks, and the mergers that turn their patches into tokens.
//!
//! `Vision::scratch_bytes` counts the tensors that are alive at once, so each is dropped early.

use crynux_protocol::description::{Activation, ModuleScope, Role, TowerKind};
use tch::Tensor;

use super::Tower;
use super::attention::Attention;
use super::layout::PatchLayout;
use crate::collective::Group;
use crate::error::Result;
use crate::nn::{activate, normalize};

impl Tower {
    pub(super) fn run_block(
        &self,
        group: &Group,
        block: usize,
        attention: &Attention,
        hidden: &mut Tensor,
    ) -> Result<()> {
        let scope = ModuleScope::Block(block);
        let attended = attention.attend(group, block, &self.heads(group, scope, hidden)?)?;
        let result = self.matmul(group, scope, Role::AttentionOutput, &attended)?;
        drop(attended);
        self.join(scope, Role::AttentionResultNorm, result, hidden)?;
        let result = self.matmul(group, scope, Role::Down, &self.mlp_up(group, scope, hidden)?)?;
        self.join(scope, Role::MlpResultNorm, result, hidden)
    }

    /// Adds a result to the stream, through its norm if it has one.
    fn join(
        &self,
        scope: ModuleScope,
        norm: Role,
        result: Tensor,
        hidden: &mut Tensor,
    ) -> Result<()> {
        let result =
            if self.has(scope, norm) { self.normalize(scope, norm, &result)? } else { result };
        Ok(hidden.f_add_(&result).map(drop)?)
    }

    /// Queries, keys and values.
    fn heads(&self, group: &Group, scope: ModuleScope, hidden: &Tensor) -> Result<Vec<Tensor>> {
        let normed = self.normalize(scope, Role::AttentionNorm, hidden)?;
        let matmul = |role| self.matmul(group, scope, role, &normed);
        if self.has(scope, Role::QueryKeyValue) {
            return Ok(matmul(Role::QueryKeyValue)?.f_chunk(3, 1)?);
        }
        let mut qkv = vec![matmul(Role::Query)?, matmul(Role::Key)?, matmul(Role::Value)?];
        if self.has(scope, Role::QueryNorm) {
            self.normalize_heads(scope, &mut qkv)?;
        }
        Ok(qkv)
    }

    /// An MLP, up to its last matmul.
    fn mlp_up(&self, group: &Group, scope: ModuleScope, hidden: &Tensor) -> Result<Tensor> {
        let normed = self.normalize(scope, Role::MlpNorm, hidden)?;
        let matmul = |role| self.matmul(group, scope, role, &normed);
        if !self.has(scope, Role::Gate) {
            return activate(&matmul(Role::Up)?, self.vision.activation);
        }
        let mut gates = activate(&matmul(Role::Gate)?, self.vision.activation)?;
        Ok(gates.f_mul_(&matmul(Role::Up)?)?)
    }

    /// `[tokens, output]`, in the order of the prompt.
    pub(super) fn merge(
        &self,
        group: &Group,
        scope: ModuleScope,
        hidden: &Tensor,
        layout: &PatchLayout,
    ) -> Result<Tensor> {
        match self.vision.design {
            TowerKind::Siglip { side } => return self.pool_planes(hidden, side),
            TowerKind::Gemma4(_) => return self.pool_padded(group, hidden, layout),
            TowerKind::Pixtral(tower) => {
                return self.merge_by_channel(group, tower, hidden, layout);
            }
            TowerKind::Tiled { .. }
            | TowerKind::Windowed { .. }
            | TowerKind::Interpolated { .. } => {}
        }
        let (merge, width) = (self.vision.merge as i64, self.vision.hidden as i64);
        let scale = self.module(scope, Role::MlpNorm)?;
        // The scale's size says whether it spans a patch or a token.
        let spans = hidden.f_view([-1, scale.weight.size1()?])?;
        let mut tokens = normalize(&spans, self.vision.norm, scale)?;
        if matches!(self.vision.design, TowerKind::Tiled { .. }) {
            let across = layout.grids[0][1] as i64 / merge;
            tokens = tokens.f_view([-1, merge, across, merge * width])?.f_transpose(1, 2)?;
        }
        tokens = tokens.f_reshape([-1, merge * merge * width])?;
        if self.has(scope, Role::Up) {
            tokens = activate(&self.matmul(group, scope, Role::Up, &tokens)?, Activation::Gelu)?;
        }
        tokens = self.matmul(group, scope, Role::Down, &tokens)?;
        let Some(windows) = &layout.windows else { return Ok(tokens) };
        let order = self.device.upload(windows.order.iter().copied())?;
        Ok(tokens.f_index_select(0, &order.f_argsort(0, false)?)?)
    }

    pub(super) fn normalize(
        &self,
        scope: ModuleScope,
        role: Role,
        input: &Tensor,
    ) -> Result<Tensor> {
        normalize(input, self.vision.norm, self.module(scope, role)?)
    }

    /// On the CPU one matmul of a large picture takes seconds, so each is a sign of progress.
    pub(super) fn matmul(
        &self,
        group: &Group,
        scope: ModuleScope,
        role: Role,
        input: &Tensor,
    ) -> Result<Tensor> {
        group.tick()?;
        self.linear(scope, role)?.forward(input)
    }
}
