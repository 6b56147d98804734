//! The blocks that transform each of a layer's tokens alone, and the tensors of each.

use serde::{Deserialize, Serialize};

use super::tensors::TensorList;
use super::{Activation, Part};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FeedForward {
    Dense(Mlp),
    Experts(Experts),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mlp {
    pub intermediate: usize,
    pub activation: Activation,
    /// Whether it multiplies its activation by a second projection. Experts always do.
    pub is_gated: bool,
    pub has_bias: bool,
}

/// MLPs, of which a router picks some for each token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experts {
    pub count: usize,
    pub active: usize,
    /// The shape of each.
    pub mlp: Mlp,
    pub router: Router,
    pub shared: Option<SharedExpert>,
    /// Whether transformers keeps each matrix as `[inputs, outputs]`, with the outputs of the gate
    /// and of `up` taking turns.
    pub is_interleaved: bool,
}

/// Scores the experts, and picks the best. Their scores become the weights of their results.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Router {
    pub scores: Scores,
    /// Whether it has a norm of the residual stream to itself: an RMS norm with no scale, times
    /// [`Part::RouterNorm`], over the square root of the hidden size.
    pub has_own_norm: bool,
    /// Whether its matmul has a bias.
    pub has_bias: bool,
    /// Whether its matmul is in float32.
    pub has_wide_logits: bool,
    /// Whether [`Part::ChoiceBias`] is added to the scores for picking, though not for weighting.
    pub has_choice_bias: bool,
    pub groups: Option<ExpertGroups>,
    /// Whether the picks' weights are scaled to a sum of 1.
    pub renormalizes: bool,
    /// The factor on the weights after that.
    pub factor: f64,
    /// Whether each weight is then multiplied by its expert's entry in [`Part::ExpertScales`].
    pub has_expert_scales: bool,
    /// Whether the weights stay in float32, and are not rounded to the model's dtype.
    pub has_wide_weights: bool,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scores {
    Softmax,
    /// The logits decide, and the softmax is over the picks alone.
    SoftmaxOfPicks,
    Sigmoid,
}

/// Equal runs of neighbouring experts. A token picks only from the `active` groups whose best two
/// scores have the largest sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertGroups {
    pub count: usize,
    pub active: usize,
}

/// An MLP that every token takes beside its experts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedExpert {
    pub mlp: Mlp,
    pub join: Join,
}

/// How the shared expert's result joins the others'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Join {
    Added,
    /// It is scaled by the sigmoid of [`Part::SharedGate`] first.
    Gated,
    /// Both results are normalised first, and the experts' input has a norm of its own.
    Normed,
}

impl FeedForward {
    pub(super) fn list(&self, tensors: &mut TensorList) {
        match self {
            Self::Dense(mlp) => mlp.list([Part::Gate, Part::Up, Part::Down], tensors),
            Self::Experts(experts) => experts.list(tensors),
        }
    }
}

impl Mlp {
    /// With no biases.
    pub fn gated(intermediate: usize, activation: Activation) -> Self {
        Self { intermediate, activation, is_gated: true, has_bias: false }
    }

    fn list(&self, [gate, up, down]: [Part; 3], tensors: &mut TensorList) {
        let (Self { intermediate, has_bias, .. }, hidden) = (*self, tensors.model.hidden);
        if self.is_gated {
            tensors.projection(gate, hidden, intermediate, has_bias);
        }
        tensors.projection(up, hidden, intermediate, has_bias);
        tensors.projection(down, intermediate, hidden, has_bias);
    }
}

impl Router {
    /// A softmax over all experts, of which the picks are renormalised.
    pub const SOFTMAX: Self = Self {
        scores: Scores::Softmax,
        has_own_norm: false,
        has_bias: false,
        has_wide_logits: false,
        has_choice_bias: false,
        groups: None,
        renormalizes: true,
        factor: 1.0,
        has_expert_scales: false,
        has_wide_weights: false,
    };

    /// Whether the picks' weights have a sum of 1 before `factor`.
    pub fn has_normalized_weights(&self) -> bool {
        self.renormalizes || self.scores == Scores::SoftmaxOfPicks
    }

    /// Whether transformers makes its matrix a linear module, as it does for Gemma 4 alone.
    pub fn is_linear_module(&self) -> bool {
        self.has_own_norm
    }
}

impl Experts {
    pub fn join(&self) -> Option<Join> {
        self.shared.map(|shared| shared.join)
    }

    fn list(&self, tensors: &mut TensorList) {
        let (Self { count, router, .. }, hidden) = (*self, tensors.model.hidden);
        if let Some(shared) = self.shared {
            FeedForward::Dense(shared.mlp).list(tensors);
        }
        tensors.projection(Part::Router, hidden, count, router.has_bias);
        let vectors = [
            (router.has_own_norm, Part::RouterNorm, hidden),
            (router.has_choice_bias, Part::ChoiceBias, count),
            (router.has_expert_scales, Part::ExpertScales, count),
        ];
        for (_, part, size) in vectors.into_iter().filter(|(is_present, ..)| *is_present) {
            tensors.weight(part, &[size]);
        }
        match self.join() {
            Some(Join::Gated) => tensors.weight(Part::SharedGate, &[1, hidden]),
            Some(Join::Normed) => {
                let norms = [Part::ExpertNorm, Part::ExpertResultNorm, Part::SharedResultNorm];
                norms.into_iter().for_each(|part| tensors.norm(part));
            }
            Some(Join::Added) | None => {}
        }
        for expert in 0..count {
            tensors.item = expert;
            self.mlp.list([Part::ExpertGate, Part::ExpertUp, Part::ExpertDown], tensors);
        }
        tensors.item = 0;
    }
}
