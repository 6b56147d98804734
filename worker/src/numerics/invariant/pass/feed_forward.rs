//! A pass's MLPs and experts.

use tch::Tensor;

use super::super::backend::{Epilogue, Kernels, NextMatmul};
use super::super::feed_forward::{Experts, Mlp};
use super::{Input, Pass, next};
use crate::error::{Error, Result};

impl<K: Kernels> Pass<'_, K> {
    fn activations(&self, index: usize, input: Input, mlp: &Mlp) -> Result<Tensor> {
        let columns = self.layer_columns(index, 1, |shard| &shard.intermediate);
        self.matmul(input, (&mlp.up, Epilogue::Activate), &columns, next(&mlp.down))
    }

    /// The layer's dense MLP or shared expert, from its norm on.
    pub(super) fn run_mlp(
        &self,
        index: usize,
        hidden: &Tensor,
        epilogue: Epilogue,
        next: Option<NextMatmul>,
    ) -> Result<Tensor> {
        let layer = &self.stage.layers[index];
        let mlp = layer.mlp.as_ref().ok_or_else(|| Error::fault("the layer has no MLP"))?;
        let inner = self.activations(index, (hidden, Some(&layer.mlp_norm)), mlp)?;
        self.matmul((&inner, None), (&mlp.down, epilogue), &self.hidden_columns(), next)
    }

    /// The routes, and the experts' input.
    fn route(
        &self,
        index: usize,
        hidden: &Tensor,
        experts: &Experts,
    ) -> Result<(K::Routes, Tensor)> {
        let (Experts { router, norms, .. }, layer) = (experts, &self.stage.layers[index]);
        let norm = norms.as_ref().map_or(&layer.mlp_norm, |norms| &norms.input);
        let input = router.norm.as_ref().map(|_| self.kernels.norm(hidden, norm)).transpose()?;
        let (logits, normed) =
            self.project((hidden, router.norm.as_ref().unwrap_or(norm)), &router.matrix)?;
        Ok((self.kernels.route(router, &logits)?, input.unwrap_or(normed)))
    }

    pub(super) fn run_experts(
        &self,
        index: usize,
        hidden: &Tensor,
        experts: &Experts,
        epilogue: Epilogue,
    ) -> Result<Tensor> {
        let (own, next) = (self.stage.shard.hidden.len(), self.after(index));
        let (routes, input) = self.route(index, hidden, experts)?;
        let shared = self.stage.layers[index].mlp.as_ref().filter(|_| experts.norms.is_none());
        let shared = shared.map(|mlp| {
            let inner = self.activations(index, (&input, None), mlp)?;
            self.kernels.matmul(&inner, &mlp.down, Epilogue::Identity, own)
        });
        let shared = shared.transpose()?;
        let columns = self.layer_columns(index, 1, |shard| &shard.expert_intermediate);
        let inner = self.gather(&columns, None, |kernels, width| {
            kernels.expert_matmul(&routes, &input, &experts.up, true, width)
        })?;
        let picks = self.kernels.expert_matmul(&routes, &inner, &experts.down, false, own)?;
        drop((input, inner));
        let sum = self.gather(&self.hidden_columns(), next, |kernels, width| {
            kernels.combine_experts(&routes, &picks, shared.as_ref(), epilogue, width)
        })?;
        let Some(norms) = &experts.norms else { return Ok(sum) };
        drop(picks);
        // Such a layer has result norms, so `epilogue` is the identity.
        let shared = self.run_mlp(index, hidden, epilogue, None)?;
        let shared = self.kernels.norm(&shared, &norms.shared_result)?;
        self.kernels.add_norm(&shared, &sum, &norms.result, None)
    }
}
