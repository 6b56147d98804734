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
        let _ = hidden.f_add_(&self.matmul(group, scope, Role::AttentionOutput, &attended)?)?;
        drop(attended);
        let inner = self.mlp_up(group, scope, hidden)?;
        let _ = hidden.f_add_(&self.matmul(group, scope, Role::Down, &inner)?)?;
        Ok(())
    }

    /// Queries, keys and values.
    fn heads(&self, group: &Group, scope: ModuleScope, hidden: &Tensor) -> Result<Vec<Tensor>> {
        let normed = normalize(hidden, self.vision.norm, self.module(scope, Role::AttentionNorm)?)?;
        let matmul = |role| self.matmul(group, scope, role, &normed);
        if self.has(scope, Role::QueryKeyValue) {
            return Ok(matmul(Role::QueryKeyValue)?.f_chunk(3, 1)?);
        }
        [Role::Query, Role::Key, Role::Value].into_iter().map(matmul).collect()
    }

    /// An MLP, up to its last matmul.
    fn mlp_up(&self, group: &Group, scope: ModuleScope, hidden: &Tensor) -> Result<Tensor> {
        let normed = normalize(hidden, self.vision.norm, self.module(scope, Role::MlpNorm)?)?;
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

    /// On the CPU one matmul of a large picture takes seconds, so each is a sign of progress.
    fn matmul(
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
