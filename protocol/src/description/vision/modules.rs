//! A tower's weights, by their role.

use super::Vision;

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
    /// The convolution or matrix that embeds a patch.
    Patches,
    Positions,
    /// `[2, positions, hidden]`: a table for columns, and one for rows.
    AxisPositions,
    InputNorm,
    AttentionNorm,
    Query,
    Key,
    Value,
    QueryKeyValue,
    QueryNorm,
    KeyNorm,
    AttentionOutput,
    AttentionResultNorm,
    /// This and the next three are a block's MLP, or a merger's.
    MlpNorm,
    Gate,
    Up,
    Down,
    MlpResultNorm,
    /// The matrix that makes one vector of a token's patches.
    PatchMerger,
    /// The norm of a token that is the mean of its patches.
    PooledNorm,
    /// What is subtracted from such a token, and the factor on the rest.
    PooledBias,
    PooledScale,
    /// A last matrix that is stored as `[inputs, outputs]`.
    Projection,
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

impl Module {
    /// Whether transformers makes it a linear module, which bitsandbytes quantises.
    pub fn is_linear(&self) -> bool {
        self.shape.len() == 2 && !matches!(self.role, Role::Positions | Role::Projection)
    }

    fn weight_name(&self) -> String {
        use Role::*;
        match self.role {
            AxisPositions | PooledBias | PooledScale | Projection => self.name.clone(),
            _ => format!("{}.weight", self.name),
        }
    }
}

impl Vision {
    /// Each tensor's name, without the prefix that a checkpoint may put before it, and its shape.
    /// They are those of [`Self::modules`] in order, each bias after its weight.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let mut tensors = Vec::new();
        for module in self.modules() {
            let bias = || (format!("{}.bias", module.name), vec![module.shape[0]]);
            let bias = module.has_bias.then(bias);
            tensors.push((module.weight_name(), module.shape));
            tensors.extend(bias);
        }
        tensors
    }

    /// Whether one of [`Self::tensors`] is the matrix of a linear module.
    pub fn is_linear_weight(&self, item: usize) -> bool {
        let tensors = |it: Module| [it.is_linear()].into_iter().chain(it.has_bias.then_some(false));
        self.modules().into_iter().flat_map(tensors).nth(item) == Some(true)
    }

    pub fn modules(&self) -> Vec<Module> {
        let blocks = (0..self.depth).map(ModuleScope::Block);
        let deep = (0..self.deep_layers()).map(ModuleScope::Deep);
        let scopes =
            [ModuleScope::Input].into_iter().chain(blocks).chain(deep).chain([ModuleScope::Output]);
        let modules = scopes.flat_map(|scope| {
            let (prefix, entries) = self.entries(scope);
            entries.into_iter().map(move |(role, name, shape, has_bias)| Module {
                scope,
                role,
                name: format!("{prefix}{name}"),
                shape,
                has_bias,
            })
        });
        modules.collect()
    }
}
