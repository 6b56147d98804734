//! Property tests of attention on the CPU.

use std::ops::Range;

use crynux_protocol::step::PAGE_TOKENS;
use half::{bf16, f16};
use proptest::prelude::*;
use tch::Tensor;

use super::super::attention::{Attention, PagedSequence, store};
use super::super::avx2::Avx2;
use super::super::element::{Element, elements, elements_mut};
use super::super::simd::{Portable, Simd};
use super::super::thread_pool::ThreadPool;
use super::support::*;

const SCALE: f32 = 0.75;

#[derive(Clone, Debug)]
struct Case {
    kv_heads: usize,
    heads_per_kv: usize,
    head_dim: usize,
    window: Option<usize>,
    length: usize,
    has_sinks: bool,
    /// The last position that each one sees.
    last_visible: Option<Vec<usize>>,
}

fn cases() -> impl Strategy<Value = Case> {
    let windows = prop::option::of(1..300usize);
    let lengths = prop_oneof![3 => 1..100usize, 1 => 250..530usize];
    (1..3usize, 1..6usize, 1..75usize, windows, lengths, any::<bool>()).prop_map(
        |(kv_heads, heads_per_kv, head_dim, window, length, has_sinks)| Case {
            kv_heads,
            heads_per_kv,
            head_dim,
            window,
            length,
            has_sinks,
            last_visible: None,
        },
    )
}

impl Case {
    fn heads(&self) -> Range<usize> {
        0..self.kv_heads * self.heads_per_kv
    }

    fn queries(&self) -> Tensor {
        noise::<f32>(1, &[self.length, self.heads().len(), self.head_dim])
    }

    fn sinks(&self) -> Tensor {
        noise::<f32>(3, &[self.heads().len()]) * 4
    }

    fn cache<E: Element>(&self) -> Tensor {
        noise::<E>(2, &[2, self.kv_heads, self.length, self.head_dim])
    }

    /// Pages that are written up to `length`.
    fn pages<E: Element>(&self, kv_heads: &Range<usize>, length: usize) -> Vec<Tensor> {
        let new_kv = cut(&self.cache::<E>(), 1, kv_heads).permute([2, 0, 1, 3]);
        let new_kv = new_kv.to_kind(f32::KIND).contiguous();
        let size = 2 * kv_heads.len() * self.head_dim;
        let pages = (0..length.div_ceil(PAGE_TOKENS)).map(|_| unwritten::<E>(&[size, PAGE_TOKENS]));
        let mut pages: Vec<_> = pages.collect();
        for (position, new_kv) in (0..length).zip(elements(&new_kv).chunks(size)) {
            let page = elements_mut::<E>(&mut pages[position / PAGE_TOKENS]);
            store(Portable, new_kv, self.head_dim, position, page);
        }
        pages
    }

    /// `[tokens, heads, head_dim]` of a batch with a row for each of `spans`.
    fn part<E: Element>(
        &self,
        simd: impl Simd,
        threads: usize,
        spans: &[Range<usize>],
        heads: &Range<usize>,
    ) -> Tensor {
        let Self { heads_per_kv, head_dim, window, .. } = *self;
        let kv_heads = heads.start / heads_per_kv..heads.end.div_ceil(heads_per_kv);
        let pages = Vec::from_iter(spans.iter().map(|span| self.pages::<E>(&kv_heads, span.end)));
        let sequences =
            Vec::from_iter(spans.iter().zip(&pages).map(|(span, pages)| PagedSequence {
                positions: span.clone(),
                pages: pages.iter().map(elements::<E>).collect(),
                exponents: None,
            }));
        let queries = select(&self.queries(), spans, heads);
        let sinks = cut(&self.sinks(), 0, heads);
        let own =
            |all: &Vec<usize>| Vec::from_iter(spans.iter().cloned().flatten().map(|it| all[it]));
        let last_visible = self.last_visible.as_ref().map(own);
        let attention = Attention {
            heads: heads.clone(),
            kv_heads,
            heads_per_kv,
            head_dim,
            window,
            scale: SCALE,
            sinks: if self.has_sinks { elements(&sinks) } else { &[] },
            last_visible: last_visible.as_deref(),
            queries: elements(&queries),
            stride: heads.len() * head_dim,
        };
        let tokens = spans.iter().map(Range::len).sum();
        let mut padded = unwritten::<E>(&[tokens, heads.len() + 1, head_dim]);
        let threads = ThreadPool::new(threads).unwrap();
        attention.compute(simd, &threads, &sequences, elements_mut::<E>(&mut padded));
        assert_eq!(padded.select(1, -1).count_nonzero(None).int64_value(&[]), 0);
        cut(&padded, 1, &(0..heads.len()))
    }

    fn whole<E: Element>(&self, simd: impl Simd) -> Tensor {
        self.part::<E>(simd, 1, std::slice::from_ref(&(0..self.length)), &self.heads())
    }

    fn check_against_float64<E: Element>(&self) {
        let cache = exact(&self.cache::<E>());
        let cache = cache.repeat_interleave_self_int(self.heads_per_kv as i64, 1, None);
        let scores = exact(&self.queries()).transpose(0, 1).matmul(&cache.get(0).transpose(1, 2));
        let visible = scores.ones_like().tril(0);
        for (position, &last) in self.last_visible.iter().flatten().enumerate() {
            let _ = visible.select(1, position as i64).narrow(1, 0, last as i64 + 1).fill_(1);
        }
        let visible = visible.triu(1 - self.window.unwrap_or(1000) as i64);
        let weights = (scores * f64::from(SCALE) + visible.log()).exp();
        let sinks = exact(&self.sinks()).exp().view([-1, 1, 1]) * f64::from(self.has_sinks);
        let weights = &weights / (weights.sum_dim_intlist(-1, true, None) + sinks);
        let expected = weights.matmul(&cache.get(1)).transpose(0, 1);
        assert_close(&with_best_simd!(|simd| self.whole::<E>(simd)), &expected, 2e-6);
    }

    fn check_part<E: Element>(&self, threads: usize, spans: &[Range<usize>], heads: &Range<usize>) {
        with_best_simd!(|simd| assert_same_bits(
            &self.part::<E>(simd, threads, spans, heads),
            &select(&self.whole::<E>(simd), spans, heads)
        ));
    }

    fn check_portable<E: Element>(&self) {
        let best = with_best_simd!(|simd| self.whole::<E>(simd));
        assert_same_bits(&self.whole::<E>(Portable), &best);
        if let Some(avx2) = Avx2::detect() {
            assert_same_bits(&self.whole::<E>(avx2.without_avx512()), &best);
        }
    }
}

fn select(all: &Tensor, spans: &[Range<usize>], heads: &Range<usize>) -> Tensor {
    cut(&Tensor::cat(&Vec::from_iter(spans.iter().map(|span| cut(all, 0, span))), 0), 1, heads)
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn attention_agrees_with_float64(case in cases()) {
        case.check_against_float64::<f32>();
        case.check_against_float64::<f16>();
        case.check_against_float64::<bf16>();
    }

    #[test]
    fn attention_is_independent_of_threads_other_tokens_and_other_heads(
        case in cases(),
        threads in 1..6usize,
        ends: [prop::sample::Index; 5],
    ) {
        let heads = some_of(case.heads().len(), ends[0], ends[1]);
        let token = some_of(case.length, ends[2], ends[2]);
        let spans = [token, some_of(case.length, ends[3], ends[4])];
        case.check_part::<f32>(threads, &spans[..1], &heads);
        case.check_part::<f32>(threads, &spans, &heads);
        case.check_part::<f16>(threads, &spans, &heads);
        case.check_part::<bf16>(threads, &spans, &heads);
    }

    #[test]
    fn the_portable_attention_has_the_same_bits(case in cases()) {
        case.check_portable::<f32>();
        case.check_portable::<f16>();
        case.check_portable::<bf16>();
    }
}

/// The spans cross a page and a segment, and these heads are wide enough for AVX-512.
#[test]
fn a_span_has_the_bits_of_single_positions() {
    fn check<E: Element>(case: &Case) {
        let single = Vec::from_iter((250..266).map(|position| position..position + 1));
        let single = case.part::<E>(Portable, 1, &single, &case.heads());
        for count in [2, 3, 5, 16] {
            let span = 250..250 + count;
            let spans = std::slice::from_ref(&span);
            let found = with_best_simd!(|simd| case.part::<E>(simd, 2, spans, &case.heads()));
            assert_same_bits(&found, &cut(&single, 0, &(0..count)));
        }
    }
    for (heads_per_kv, head_dim, window) in [(1, 128, None), (3, 64, Some(70))] {
        let case = Case {
            kv_heads: 1,
            heads_per_kv,
            head_dim,
            window,
            length: 266,
            has_sinks: false,
            last_visible: None,
        };
        check::<f32>(&case);
        check::<f16>(&case);
        check::<bf16>(&case);
    }
}

/// The pictures cross a page and a segment, and one is longer than the window.
#[test]
fn a_picture_sees_itself_wherever_the_chunk_starts() {
    let pictures = [3..9, 50..140, 250..270];
    let last = |at| pictures.iter().find(|it| it.contains(&at)).map_or(at, |it| it.end - 1);
    let last_visible = Some((0..300).map(last).collect());
    let (kv_heads, heads_per_kv, head_dim, length) = (2, 2, 24, 300);
    let full = Case {
        kv_heads,
        heads_per_kv,
        head_dim,
        window: None,
        length,
        has_sinks: false,
        last_visible,
    };
    for case in [Case { window: Some(70), ..full.clone() }, full] {
        case.check_against_float64::<f32>();
        case.check_part::<bf16>(2, &[0..192, 192..300], &(1..3));
    }
}
