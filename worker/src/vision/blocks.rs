//! The tower's blocks, and the mergers that turn their patches into tokens.
//!
//! `Vision::scratch_bytes` counts the tensors that are alive at once, so each is dropped early.

use crynux_protocol::description::{Activation, ModuleScope, Role, TowerKind};
use tch::Tensor;

use super::Tower;
use super::attention::Attention;
use super::layout::Layout;
use crate::collective::Group;
use crate::error::Result;
use crate::nn::{activate, normalize, project};

impl Tower {
    pub(super) fn run_block(
        &self,
        group: &Group,
        block: usize,
        attention: &Attention,
        hidden: &mut Tensor,
    ) -> Result<()> {
        let place = ModuleScope::Block(block);
        let attended = attention.attend(group, block, &self.heads(group, place, hidden)?)?;
        let _ = hidden.f_add_(&self.product(group, place, Role::AttentionOutput, &attended)?)?;
        drop(attended);
        let inner = self.widen(group, place, hidden)?;
        let _ = hidden.f_add_(&self.product(group, place, Role::Down, &inner)?)?;
        Ok(())
    }

    /// Queries, keys and values.
    fn heads(&self, group: &Group, place: ModuleScope, hidden: &Tensor) -> Result<Vec<Tensor>> {
        let normed = normalize(hidden, self.vision.norm, self.module(place, Role::AttentionNorm)?)?;
        let product = |role| self.product(group, place, role, &normed);
        if self.has(place, Role::QueryKeyValue) {
            return Ok(product(Role::QueryKeyValue)?.f_chunk(3, 1)?);
        }
        [Role::Query, Role::Key, Role::Value].into_iter().map(product).collect()
    }

    /// An MLP, up to its last product.
    fn widen(&self, group: &Group, place: ModuleScope, hidden: &Tensor) -> Result<Tensor> {
        let normed = normalize(hidden, self.vision.norm, self.module(place, Role::MlpNorm)?)?;
        let product = |role| self.product(group, place, role, &normed);
        if !self.has(place, Role::Gate) {
            return activate(&product(Role::Up)?, self.vision.activation);
        }
        let mut gates = activate(&product(Role::Gate)?, self.vision.activation)?;
        Ok(gates.f_mul_(&product(Role::Up)?)?)
    }

    /// `[tokens, output]`, in the order of the prompt.
    pub(super) fn merge(
        &self,
        group: &Group,
        place: ModuleScope,
        hidden: &Tensor,
        layout: &Layout,
    ) -> Result<Tensor> {
        let (merge, width) = (self.vision.merge as i64, self.vision.hidden as i64);
        let scale = self.module(place, Role::MlpNorm)?;
        // Its size says whether it spans a patch or a token.
        let spans = hidden.f_view([-1, scale.weight.size1()?])?;
        let mut tokens = normalize(&spans, self.vision.norm, scale)?;
        if matches!(self.vision.design, TowerKind::Tiled { .. }) {
            let across = layout.grids[0][1] as i64 / merge;
            tokens = tokens.f_view([-1, merge, across, merge * width])?.f_transpose(1, 2)?;
        }
        tokens = tokens.f_reshape([-1, merge * merge * width])?;
        if self.has(place, Role::Up) {
            tokens = activate(&self.product(group, place, Role::Up, &tokens)?, Activation::Gelu)?;
        }
        tokens = self.product(group, place, Role::Down, &tokens)?;
        let Some(windows) = &layout.windows else { return Ok(tokens) };
        let order = self.device.upload(windows.order.iter().copied())?;
        Ok(tokens.f_index_select(0, &order.f_argsort(0, false)?)?)
    }

    /// On the CPU one product of a large picture takes seconds, so each is a sign of progress.
    fn product(
        &self,
        group: &Group,
        place: ModuleScope,
        role: Role,
        input: &Tensor,
    ) -> Result<Tensor> {
        group.tick()?;
        project(input, self.module(place, role)?)
    }
}
