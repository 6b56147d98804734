//! One pass's [`Kernels`]: from tensors to slices, and the steps that take a token at a time.

use std::marker::PhantomData;
use std::ops::Range;
use std::rc::Rc;

use crynux_protocol::job::Token;
use crynux_protocol::step::PAGE_TOKENS;
use tch::{Device, Kind, Tensor};

use super::super::backend::{Kernels, Then};
use super::super::pages::Page;
use super::super::stage::{Affine, Stage};
use super::attention::{Attention, Sequence, store};
use super::element::{Element, Floats, add_to, elements, elements_mut, narrow, widen};
use super::math;
use super::product::{Finish, Order, Product};
use super::simd::Simd;
use super::threads::Threads;
use crate::decoder::Frequencies;
use crate::error::{Error, Result};

/// The tokens of a pass.
pub struct Input<'a> {
    pub is_prompt: bool,
    pub tokens: &'a [Token],
    /// The rows that the tokens belong to, in order.
    pub spans: &'a [Span<'a>],
}

pub struct Span<'a> {
    pub positions: Range<usize>,
    pub pages: &'a [Rc<Page>],
}

impl Input<'_> {
    fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(|span| span.positions.clone())
    }
}

pub struct CpuKernels<'a, S, E> {
    simd: S,
    threads: &'a Threads,
    stage: &'a Stage,
    input: &'a Input<'a>,
    /// Each token's cosines and then its sines, if the model rotates its heads.
    turns: Option<Vec<f32>>,
    element: PhantomData<E>,
}

impl<'a, S: Simd, E: Element> CpuKernels<'a, S, E> {
    pub fn new(simd: S, threads: &'a Threads, stage: &'a Stage, input: &'a Input) -> Self {
        let turns = stage.frequencies.as_ref().map(|known| turns(known, input.positions()));
        Self { simd, threads, stage, input, turns, element: PhantomData }
    }

    fn widened(&self, tensor: &Tensor) -> Floats {
        let values = elements::<E>(tensor);
        let mut wide = Floats::zeros(values.len());
        self.simd.vectorize(
            #[inline(always)]
            || widen(self.simd, values, &mut wide),
        );
        wide
    }

    /// All of `qkv` in float32, with the queries and keys normalised and rotated.
    fn prepare_heads(&self, layer: usize, qkv: &[E]) -> Floats {
        let Stage { model, share, layers, .. } = self.stage;
        let (simd, norm, head_dim) = (self.simd, model.norm, model.head_dim);
        let (queries, keys) = (share.heads.len(), share.kv_heads.len());
        let scales = layers[layer].head_norms.as_ref();
        let scales = scales.map(|scales| scales.each_ref().map(|scale| self.widened(scale)));
        let (turns, width) = (self.turns.as_deref(), qkv.len() / self.tokens());
        let mut heads = Floats::zeros(qkv.len());
        self.threads.for_rows(&mut heads, width, |tokens, rows| {
            simd.vectorize(
                #[inline(always)]
                || {
                    widen(simd, &qkv[tokens.start * width..tokens.end * width], rows);
                    for (token, row) in tokens.zip(rows.chunks_mut(width)) {
                        for (index, head) in (0..queries + keys).zip(row.chunks_mut(head_dim)) {
                            if let Some(scales) = &scales {
                                math::normalize(
                                    simd,
                                    norm,
                                    &scales[usize::from(index >= queries)],
                                    head,
                                );
                            }
                            if let Some(turns) = turns {
                                math::rotate(&turns[token * head_dim..][..head_dim], head);
                            }
                        }
                    }
                },
            );
        });
        heads
    }

    /// Where a layer lies in a page.
    fn in_page(&self, layer: usize) -> Range<usize> {
        let size = 2 * self.stage.share.kv_heads.len() * PAGE_TOKENS * self.stage.model.head_dim;
        layer * size..(layer + 1) * size
    }

    fn store_keys_and_values(&self, layer: usize, heads: &[f32]) {
        let (simd, head_dim) = (self.simd, self.stage.model.head_dim);
        let mut rows = heads.chunks(heads.len() / self.tokens());
        for Span { positions, pages } in self.input.spans {
            for (position, row) in positions.clone().zip(&mut rows) {
                let mut page = pages[position / PAGE_TOKENS].tensor.shallow_clone();
                let page = &mut elements_mut::<E>(&mut page)[self.in_page(layer)];
                let fresh = &row[self.stage.share.heads.len() * head_dim..];
                simd.vectorize(
                    #[inline(always)]
                    || store(simd, fresh, head_dim, position, page),
                );
            }
        }
    }
}

impl<S: Simd, E: Element> Kernels for CpuKernels<'_, S, E> {
    fn tokens(&self) -> usize {
        self.input.tokens.len()
    }

    fn embed(&self) -> Result<Tensor> {
        let (simd, hidden) = (self.simd, self.stage.model.hidden);
        let look_up = |table, index: usize, what: &str| {
            let row = elements::<E>(table).chunks(hidden).nth(index);
            row.ok_or_else(|| Error::fault(format!("{what} {index} has no embedding")))
        };
        let table = self.stage.embedding.as_ref();
        let table = table.ok_or_else(|| Error::fault("the first stage has no embedding"))?;
        let mut result = self.stage.matrix(self.tokens(), hidden)?;
        let rows = elements_mut::<E>(&mut result).chunks_mut(hidden);
        for ((row, &token), position) in rows.zip(self.input.tokens).zip(self.input.positions()) {
            row.copy_from_slice(look_up(table, token as usize, "token")?);
            if let Some(table) = &self.stage.position_embedding {
                let (learned, mut sums) =
                    (look_up(table, position, "position")?, vec![0.0; hidden]);
                simd.vectorize(
                    #[inline(always)]
                    || {
                        widen(simd, row, &mut sums);
                        add_to(simd, learned, &mut sums);
                        narrow(simd, &sums, row);
                    },
                );
            }
        }
        Ok(result)
    }

    fn norm(&self, input: &Tensor, scale: &Affine) -> Result<Tensor> {
        let (simd, norm, hidden) = (self.simd, self.stage.model.norm, self.stage.model.hidden);
        let (input, bias) = (elements::<E>(input), scale.bias.as_ref().map(elements::<E>));
        let scale = self.widened(&scale.weight);
        let mut result = self.stage.matrix(input.len() / hidden, hidden)?;
        self.threads.for_rows(elements_mut::<E>(&mut result), hidden, |tokens, rows| {
            let mut wide = Floats::zeros(hidden);
            simd.vectorize(
                #[inline(always)]
                || {
                    for (token, row) in tokens.zip(rows.chunks_mut(hidden)) {
                        widen(simd, &input[token * hidden..][..hidden], &mut wide);
                        math::normalize(simd, norm, &scale, &mut wide);
                        if let Some(bias) = bias {
                            add_to(simd, bias, &mut wide);
                        }
                        narrow(simd, &wide, row);
                    }
                },
            );
        });
        Ok(result)
    }

    fn product(&self, input: &Tensor, matrix: &Affine, then: Then, width: usize) -> Result<Tensor> {
        let model = &self.stage.model;
        let (tokens, length) = input.size2()?;
        let is_head = matches!(then, Then::Logits);
        let product = Product {
            // The head sees only one token of a prompt.
            order: if self.input.is_prompt && !is_head { Order::Panels } else { Order::Dots },
            input: elements::<E>(input),
            weights: elements(&matrix.weight),
            length: length as usize,
            bias: matrix.bias.as_ref().map(elements),
            finish: match then {
                Then::Keep | Then::Logits => Finish::Keep,
                Then::Activate if model.gated_mlp => Finish::Gate(model.activation),
                Then::Activate => Finish::Activate(model.activation),
                Then::AddTo { residual, first_column } => Finish::Add {
                    residual: &elements(residual)[first_column..],
                    stride: model.hidden,
                },
            },
        };
        let kind = if is_head { Kind::Float } else { E::KIND };
        let mut result = Tensor::f_empty([tokens, width as i64], (kind, Device::Cpu))?;
        match is_head {
            true => product.compute(self.simd, self.threads, elements_mut::<f32>(&mut result)),
            false => product.compute(self.simd, self.threads, elements_mut::<E>(&mut result)),
        }
        Ok(result)
    }

    fn attend(&self, layer: usize, qkv: Tensor, width: usize) -> Result<Tensor> {
        let Stage { model, share, .. } = self.stage;
        if share.heads.is_empty() {
            return Ok(self.stage.matrix(self.tokens(), width)?.f_zero_()?);
        }
        let heads = self.prepare_heads(layer, elements(&qkv));
        self.store_keys_and_values(layer, &heads);
        let sequences = self.input.spans.iter().map(|Span { positions, pages }| {
            let pages = pages.iter().map(|page| &elements::<E>(&page.tensor)[self.in_page(layer)]);
            Sequence { positions: positions.clone(), pages: pages.collect() }
        });
        let settings = self.stage.settings(layer);
        let attention = Attention {
            heads: share.heads.clone(),
            kv_heads: share.kv_heads.clone(),
            heads_per_kv: model.heads_per_kv(),
            head_dim: model.head_dim,
            window: settings.window,
            scale: settings.attention_scale as f32,
            queries: &heads,
            stride: heads.len() / self.tokens(),
        };
        let mut result = self.stage.matrix(self.tokens(), width)?;
        let sequences: Vec<_> = sequences.collect();
        attention.compute(self.simd, self.threads, &sequences, elements_mut(&mut result));
        Ok(result)
    }

    fn last(&self, hidden: Tensor) -> Result<Tensor> {
        Ok(if self.input.is_prompt { hidden.f_narrow(0, -1, 1)? } else { hidden })
    }
}

/// An angle is rounded to float32, as it was when the model was trained.
fn turns(frequencies: &Frequencies, positions: impl Iterator<Item = usize>) -> Vec<f32> {
    let inverse = elements::<f32>(&frequencies.inverse);
    let mut turns = Vec::new();
    for position in positions {
        for wave in [f64::cos, f64::sin] {
            let angles = inverse.iter().map(|inverse| f64::from(position as f32 * inverse));
            turns.extend(angles.map(|angle| (wave(angle) * frequencies.amplitude) as f32));
        }
    }
    turns
}
