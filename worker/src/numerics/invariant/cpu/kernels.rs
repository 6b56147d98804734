//! [`Kernels`] on the CPU: turns tensors into slices, and runs the per-token steps.

use std::marker::PhantomData;

use crynux_protocol::description::NormKind;
use tch::{Device, Kind, Tensor};

use super::super::backend::{Epilogue, Kernels};
use super::super::feed_forward::{self, logit_factor};
use super::super::layer::{Linear, Params};
use super::super::stage::Stage;
use super::element::{AlignedFloats, Element, add_to, elements, elements_mut, narrow, widen};
use super::experts::Routes;
use super::input::Input;
use super::linear_attention::DeltaRule;
use super::math;
use super::matmul::{Matmul, SliceEpilogue, SumOrder};
use super::router::Router;
use super::simd::{LANES, Simd};
use super::thread_pool::ThreadPool;
use super::weights::Weights;
use crate::error::{Error, Result};

pub struct CpuKernels<'a, S, E> {
    pub(super) simd: S,
    pub(super) threads: &'a ThreadPool,
    pub(super) stage: &'a Stage,
    pub(super) input: &'a Input<'a>,
    /// The tokens' cosines and sines, for each of the stage's RoPE tables.
    pub(super) cos_sin: Vec<Vec<f32>>,
    element: PhantomData<E>,
}

impl<'a, S: Simd, E: Element> CpuKernels<'a, S, E> {
    pub fn new(simd: S, threads: &'a ThreadPool, stage: &'a Stage, input: &'a Input) -> Self {
        let cos_sin =
            stage.rope_tables.iter().map(|rope_table| input.cos_sin(rope_table)).collect();
        Self { simd, threads, stage, input, cos_sin, element: PhantomData }
    }

    pub(super) fn widened(&self, tensor: &Tensor) -> AlignedFloats {
        let values = elements::<E>(tensor);
        let mut wide = AlignedFloats::zeros(values.len());
        self.simd.vectorize(
            #[inline(always)]
            || widen(self.simd, values, &mut wide),
        );
        wide
    }

    /// A norm's factors.
    pub(super) fn scale(&self, weight: &Tensor) -> AlignedFloats {
        let mut scale = self.widened(weight);
        if self.stage.model.norm.kind == NormKind::RmsFromOne {
            scale.iter_mut().for_each(|factor| *factor += 1.0);
        }
        scale
    }

    fn order(&self) -> SumOrder {
        if self.input.is_prefill { SumOrder::Gemm } else { SumOrder::Gemv }
    }

    fn normalize(
        &self,
        input: &Tensor,
        scale: &Params,
        residual: Option<&Tensor>,
        factor: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (simd, norm, hidden) = (self.simd, self.stage.model.norm, self.stage.model.hidden);
        let (input, bias) = (elements::<E>(input), scale.bias.as_ref().map(elements::<E>));
        let (scale, residual) = (self.scale(&scale.weight), residual.map(elements::<E>));
        let factor = factor.map(|factor| self.widened(factor)[0]);
        let mut result = self.stage.matrix(input.len() / hidden, hidden)?;
        self.threads.for_rows(elements_mut::<E>(&mut result), hidden, |tokens, rows| {
            let mut wide = AlignedFloats::zeros(hidden);
            simd.vectorize(
                #[inline(always)]
                || {
                    for (token, row) in tokens.zip(rows.chunks_mut(hidden)) {
                        widen(simd, &input[token * hidden..][..hidden], &mut wide);
                        math::normalize(simd, norm, &scale, &mut wide);
                        if let Some(bias) = bias {
                            add_to(simd, bias, &mut wide);
                        }
                        if let Some(residual) = residual {
                            add_to(simd, &residual[token * hidden..][..hidden], &mut wide);
                        }
                        if let Some(factor) = factor {
                            wide.iter_mut().for_each(|value| *value *= factor);
                        }
                        narrow(simd, &wide, row);
                    }
                },
            );
        });
        Ok(result)
    }
}

impl<S: Simd, E: Element> Kernels for CpuKernels<'_, S, E> {
    type Routes = Routes;

    fn tokens(&self) -> usize {
        self.input.tokens.len()
    }

    fn embed(&self) -> Result<Tensor> {
        let (simd, hidden) = (self.simd, self.stage.model.hidden);
        let missing = |what, index| Error::fault(format!("{what} {index} has no embedding"));
        let look_up = |table, position| {
            let row = elements::<E>(table).chunks(hidden).nth(position);
            row.ok_or_else(|| missing("position", position))
        };
        let table = self.stage.embedding.as_ref();
        let table = table.ok_or_else(|| Error::fault("the first stage has no embedding"))?;
        let (vocab, table) = (table.rows(), Weights::<E>::of(table)[0]);
        let mut result = self.stage.matrix(self.tokens(), hidden)?;
        let scale =
            E::round(simd, &[self.stage.model.embedding_scale.unwrap_or(1.0) as f32; LANES]);
        let (scale, mut wide) =
            (simd.to_f32(E::load(simd, &scale))[0], AlignedFloats::zeros(hidden));
        let rows = elements_mut::<E>(&mut result).chunks_mut(hidden);
        for ((row, &token), position) in rows.zip(self.input.tokens).zip(self.input.positions()) {
            if token as usize >= vocab {
                return Err(missing("token", token as usize));
            }
            let learned = self.stage.position_embedding.as_ref();
            let learned = learned.map(|table| look_up(table, position)).transpose()?;
            simd.vectorize(
                #[inline(always)]
                || {
                    table.read_row(simd, token as usize, row);
                    widen(simd, row, &mut wide);
                    wide.iter_mut().for_each(|value| *value *= scale);
                    if let Some(learned) = learned {
                        add_to(simd, learned, &mut wide);
                    }
                    narrow(simd, &wide, row);
                },
            );
        }
        Ok(result)
    }

    fn norm(&self, input: &Tensor, scale: &Params) -> Result<Tensor> {
        self.normalize(input, scale, None, None)
    }

    fn add_norm(
        &self,
        residual: &Tensor,
        input: &Tensor,
        scale: &Params,
        factor: Option<&Tensor>,
    ) -> Result<Tensor> {
        self.normalize(input, scale, Some(residual), factor)
    }

    fn matmul(
        &self,
        input: &Tensor,
        matrix: &Linear,
        epilogue: Epilogue,
        width: usize,
    ) -> Result<Tensor> {
        let Stage { model, common, .. } = self.stage;
        let (tokens, length) = input.size2()?;
        let is_head = matches!(epilogue, Epilogue::Logits);
        let matmul = Matmul {
            // The head sees only one token of a prompt.
            order: if is_head { SumOrder::Gemv } else { self.order() },
            input: elements::<E>(input),
            weights: &Weights::of(&matrix.weight),
            length: length as usize,
            bias: matrix.bias.as_ref().map(elements),
            epilogue: match epilogue {
                Epilogue::Identity => SliceEpilogue::Identity,
                Epilogue::Logits => model
                    .logit_cap
                    .map_or(SliceEpilogue::Identity, |cap| SliceEpilogue::SoftCap(cap as f32)),
                Epilogue::Activate if common.is_gated => SliceEpilogue::Gate(common.activation),
                Epilogue::Activate => SliceEpilogue::Activate(common.activation),
                Epilogue::AddResidual { residual, first_column } => SliceEpilogue::Add {
                    residual: &elements(residual)[first_column..],
                    stride: model.hidden,
                },
            },
        };
        let kind = if is_head { Kind::Float } else { E::KIND };
        let mut result = Tensor::f_empty([tokens, width as i64], (kind, Device::Cpu))?;
        match is_head {
            true => matmul.compute(self.simd, self.threads, elements_mut::<f32>(&mut result)),
            false => matmul.compute(self.simd, self.threads, elements_mut::<E>(&mut result)),
        }
        Ok(result)
    }

    fn attention(&self, layer: usize, qkv: Tensor, width: usize) -> Result<Tensor> {
        self.paged_attention(layer, &qkv, width)
    }

    fn linear_attention(&self, layer: usize, qkv: Tensor, width: usize) -> Result<Tensor> {
        let (shard, weights) = self.stage.linear_attention(layer)?;
        let rule = DeltaRule {
            shard,
            conv_weight: self.widened(&weights.conv_weight),
            dt_bias: self.widened(&weights.dt_bias),
            a_log: self.widened(&weights.a_log),
            norm: self.widened(&weights.norm),
            epsilon: self.stage.model.norm.epsilon,
        };
        let (mut result, qkv) =
            (self.stage.matrix(self.tokens(), width)?.f_zero_()?, self.widened(&qkv));
        let (columns, mut first) = (qkv.len() / self.tokens(), 0);
        for span in self.input.spans {
            let recurrent_state =
                span.recurrent_state.ok_or_else(|| Error::fault("a row has no recurrent state"))?;
            let mut state = recurrent_state.f_select(0, self.stage.slot(layer) as i64)?;
            let (state, end) = (elements_mut(&mut state), first + span.positions.len());
            let rows = &mut elements_mut::<E>(&mut result)[first * width..end * width];
            let projected = &qkv[first * columns..end * columns];
            rule.run_span(self.simd, self.threads, (span, layer), projected, state, rows);
            first = end;
        }
        Ok(result)
    }

    fn route(&self, weights: &feed_forward::Router, logits: &Tensor) -> Result<Routes> {
        let (experts, scales) = (self.stage.experts()?, weights.expert_scales.as_ref());
        let scales = scales.map(|scales| self.widened(scales));
        let router = Router {
            experts,
            logit_factor: logit_factor(&experts.router, self.stage.model.hidden),
            choice_bias: weights.choice_bias.as_ref().map(elements),
            expert_scales: scales.as_deref(),
        };
        Ok(Routes::new(self.simd, &router, self.tokens(), &mut self.widened(logits)))
    }

    fn expert_matmul(
        &self,
        routes: &Routes,
        input: &Tensor,
        matrices: &Linear,
        is_gated: bool,
        width: usize,
    ) -> Result<Tensor> {
        let all = Matmul {
            order: self.order(),
            input: elements::<E>(input),
            weights: &Weights::of(&matrices.weight),
            length: input.size2()?.1 as usize,
            bias: matrices.bias.as_ref().map(elements),
            epilogue: if is_gated {
                SliceEpilogue::Gate(self.stage.common.activation)
            } else {
                SliceEpilogue::Identity
            },
        };
        let mut result = self.stage.matrix(routes.picks(), width)?;
        routes.multiply(self.simd, self.threads, &all, elements_mut(&mut result));
        Ok(result)
    }

    fn combine_experts(
        &self,
        routes: &Routes,
        picks: &Tensor,
        shared: Option<&Tensor>,
        epilogue: Epilogue,
        width: usize,
    ) -> Result<Tensor> {
        let (simd, hidden) = (self.simd, self.stage.model.hidden);
        let terms = (elements::<E>(picks), shared.map(elements));
        let residual = match epilogue {
            Epilogue::AddResidual { residual, first_column } => {
                Some(&elements(residual)[first_column..])
            }
            _ => None,
        };
        let mut result = self.stage.matrix(self.tokens(), width)?;
        self.threads.for_rows(elements_mut(&mut result), width, |tokens, rows| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for (token, row) in tokens.zip(rows.chunks_mut(width)) {
                        let residual = residual.map(|residual| &residual[token * hidden..]);
                        routes.combine_experts(simd, token, terms, residual, row);
                    }
                },
            );
        });
        Ok(result)
    }

    fn last_tokens(&self, hidden: Tensor) -> Result<Tensor> {
        Ok(if self.input.is_prefill { hidden.f_narrow(0, -1, 1)? } else { hidden })
    }
}
