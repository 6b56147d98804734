//! The router of a mixture of experts. No shape depends on what it picks.

use crynux_protocol::description::{self, ExpertGroups, Part, Scores};
use tch::{Kind, Tensor};

use super::layer::LayerLoader;
use crate::error::Result;
use crate::nn::{Linear, WeightAndBias, project, unit_rms};

pub struct Router {
    settings: description::Router,
    active: i64,
    epsilon: f64,
    norm_scale: Option<Tensor>,
    matrix: Linear,
    choice_bias: Option<Tensor>,
    expert_scales: Option<Tensor>,
}

/// Each token's experts in turn. Both are `[tokens × active]`.
pub struct Routes {
    pub experts: Tensor,
    pub weights: Tensor,
}

impl Router {
    pub fn load(parts: &mut LayerLoader, experts: &description::Experts) -> Result<Self> {
        let settings = experts.router;
        Ok(Self {
            settings,
            active: experts.active as i64,
            epsilon: parts.model.norm.epsilon,
            norm_scale: parts.weight_if(settings.has_own_norm, Part::RouterNorm)?,
            matrix: match settings.is_linear_module() {
                true => parts.linear(Part::Router)?,
                false => Linear::Float(parts.matrix(Part::Router)?),
            },
            choice_bias: parts.weight_if(settings.has_choice_bias, Part::ChoiceBias)?,
            expert_scales: parts.weight_if(settings.has_expert_scales, Part::ExpertScales)?,
        })
    }

    pub fn has_own_norm(&self) -> bool {
        self.settings.has_own_norm
    }

    pub fn route(&self, input: &Tensor) -> Result<Routes> {
        let Self { settings, .. } = self;
        let (mut weights, experts) = self.pick(self.logits(input)?)?;
        if settings.renormalizes {
            let mut sums = weights.f_sum_dim_intlist(-1, true, None)?;
            if settings.scores == Scores::Sigmoid {
                // All of a token's sigmoids may be 0.
                sums = sums.f_add_scalar(1e-20)?;
            }
            weights = weights.f_div(&sums)?;
        }
        if settings.factor != 1.0 {
            weights = weights.f_mul_scalar(settings.factor)?;
        }
        if let Some(scales) = &self.expert_scales {
            weights = weights.f_mul(&scales.f_index(&[Some(&experts)])?)?;
        }
        if !settings.has_wide_weights {
            weights = weights.f_to_kind(input.kind())?;
        }
        Ok(Routes { experts: experts.f_reshape([-1])?, weights: weights.f_reshape([-1])? })
    }

    fn logits(&self, input: &Tensor) -> Result<Tensor> {
        let normed = self.norm_scale.as_ref().map(|scale| -> Result<_> {
            // Python's `hidden ** -0.5` is C's `pow`, so the compiler must not see the exponent.
            let factor = (input.size2()?.1 as f64).powf(std::hint::black_box(-0.5));
            let unit = unit_rms(input, self.epsilon)?.f_to_kind(input.kind())?;
            Ok(unit.f_mul(scale)?.f_mul_scalar(factor)?)
        });
        let normed = normed.transpose()?;
        let input = normed.as_ref().unwrap_or(input);
        match &self.matrix {
            Linear::Float(WeightAndBias { weight, bias }) if self.settings.has_wide_logits => {
                let wide = |tensor: &Tensor| tensor.f_to_kind(Kind::Float);
                let bias = bias.as_ref().map(wide).transpose()?;
                project(&wide(input)?, &WeightAndBias { weight: wide(weight)?, bias })
            }
            matrix => matrix.forward(input),
        }
    }

    /// The picks' scores and their experts, each `[tokens, active]`.
    fn pick(&self, logits: Tensor) -> Result<(Tensor, Tensor)> {
        let scores = match self.settings.scores {
            Scores::Softmax => logits.f_softmax(-1, Kind::Float)?,
            Scores::SoftmaxOfPicks => logits,
            Scores::Sigmoid => logits.f_sigmoid()?,
        };
        let mut ranks = match &self.choice_bias {
            Some(bias) => scores.f_add(bias)?,
            None => scores.shallow_clone(),
        };
        if let Some(groups) = self.settings.groups {
            ranks = keep_best_groups(&ranks, groups)?;
        }
        // The picks' results are summed in this order, which transformers leaves unsorted here.
        let is_sorted = self.settings.scores != Scores::Sigmoid;
        let (mut picked, experts) = ranks.f_topk(self.active, -1, true, is_sorted)?;
        if self.choice_bias.is_some() {
            picked = scores.f_gather(1, &experts, false)?;
        }
        if self.settings.scores == Scores::SoftmaxOfPicks {
            picked = picked.f_softmax(1, picked.kind())?;
        }
        Ok((picked, experts))
    }
}

/// Sets the scores outside each token's best groups to minus infinity.
fn keep_best_groups(scores: &Tensor, groups: ExpertGroups) -> Result<Tensor> {
    let (count, tokens) = (groups.count as i64, scores.size2()?.0);
    let grouped = scores.f_view([tokens, count, -1])?;
    let sums = grouped.f_topk(2, -1, true, true)?.0.f_sum_dim_intlist(-1, false, None)?;
    let best = sums.f_topk(groups.active as i64, -1, true, false)?.1;
    let every = Tensor::f_arange(count, (Kind::Int64, scores.device()))?.f_unsqueeze(1)?;
    let is_left_out = best.f_unsqueeze(1)?.f_ne_tensor(&every)?.f_all_dim(2, true)?;
    Ok(grouped.f_masked_fill(&is_left_out, f64::NEG_INFINITY)?.f_view([tokens, -1])?)
}
