//! Compiles every kernel source, which also checks the layouts in `abi.rs`. This needs no card.

use crynux_protocol::description::{Activation, Description, FeedForward, Mlp};
use crynux_protocol::plan::CacheDType;
use crynux_quant::Tiles;
use crynux_quant::random::SAMPLE_FORMATS;
use tch::Kind;

use super::super::attention_programs::{self, with_attention};
use super::super::packed::programs as packed;
use super::super::{host_experts, programs};
use super::models::{mixed, model, modern, uneven};
use crate::kernels::Source;
use crate::kernels::test_support::{ARCHITECTURES, assert_compiles, assert_kernels_exist};

fn compile(model: &Description, kind: Kind, architecture: u32, sources: &[Source]) -> Vec<Vec<u8>> {
    let build = programs::build(model, kind, architecture).unwrap();
    sources.iter().map(|&source| assert_compiles(&build, source, architecture)).collect()
}

/// For the model's first attention.
pub fn compile_attention(
    model: &Description,
    kind: Kind,
    architecture: u32,
    cache: CacheDType,
) -> [Vec<u8>; 2] {
    let build = programs::build(model, kind, architecture).unwrap();
    let build = with_attention(build, (model, model.attentions().next().unwrap()), kind, cache);
    attention_programs::SOURCES.map(|source| assert_compiles(&build, source, architecture))
}

#[test]
fn every_kernel_compiles_for_every_card() {
    let mut odd = Description { hidden: 50, has_learned_positions: true, ..model(None) };
    odd.attentions_mut().for_each(|it| (it.head_dim, it.rope) = (10, None));
    odd.layers[0].feed_forward =
        FeedForward::Dense(Mlp { is_gated: false, ..Mlp::gated(520, Activation::GeluNew) });
    let builds = ARCHITECTURES.map(|architecture| (model(None), Kind::BFloat16, architecture));
    let others =
        [(model(None), Kind::Half, 86), (model(None), Kind::Float, 120), (odd, Kind::Half, 89)];
    for (model, kind, architecture) in builds.into_iter().chain(others) {
        compile(&model, kind, architecture, &programs::SOURCES);
        compile_attention(&model, kind, architecture, CacheDType::Model);
    }
}

#[test]
fn the_newer_blocks_compile_for_every_card() {
    let sources = [programs::SOURCES[0], programs::EXPERTS[0], programs::LINEAR_ATTENTION[0]];
    for architecture in ARCHITECTURES {
        compile(&modern(), Kind::BFloat16, architecture, &sources);
    }
    compile(&uneven(), Kind::Half, 86, &sources);
    compile(&modern(), Kind::Float, 120, &sources);
    compile(&mixed(), Kind::BFloat16, 86, &sources);
    for model in [modern(), uneven(), mixed()] {
        compile_attention(&model, Kind::BFloat16, 90, CacheDType::Model);
    }
}

#[test]
fn every_kernel_that_is_looked_up_exists() {
    let model = modern();
    let all = [&programs::SOURCES[..], &programs::EXPERTS, &programs::LINEAR_ATTENTION].concat();
    let mut binaries = compile(&model, Kind::BFloat16, 86, &all);
    // Attention without tensor cores is compiled in place of the other kernels, not beside them.
    for kind in [Kind::BFloat16, Kind::Float] {
        binaries.extend(compile_attention(&model, kind, 86, CacheDType::Model));
    }
    assert_kernels_exist(include_str!("../attention_programs.rs"), &binaries);
    assert_kernels_exist(include_str!("../programs.rs"), &binaries);
}

/// Each format takes turns at the cards, dtypes and depths, since all of them would take minutes.
#[test]
fn every_packed_format_compiles() {
    let (model, kinds) = (modern(), [Kind::BFloat16, Kind::Half].into_iter().cycle());
    let cases =
        kinds.zip(ARCHITECTURES.into_iter().cycle()).zip([96, 128, 256].into_iter().cycle());
    for (index, (format, ((kind, architecture), depth))) in
        SAMPLE_FORMATS.into_iter().zip(cases).enumerate()
    {
        let common = programs::build(&model, kind, architecture).unwrap();
        let build = packed::with_format(common, Tiles::new(format, depth), architecture);
        let sources = &packed::SOURCES[..];
        let binaries =
            Vec::from_iter(sources.iter().map(|&it| assert_compiles(&build, it, architecture)));
        if index == 0 {
            assert_kernels_exist(include_str!("../packed/programs.rs"), &binaries);
        }
    }
}

#[test]
fn the_kernels_of_host_experts_compile_for_every_card() {
    let compile = |card| assert_compiles(&host_experts::build(512), host_experts::SOURCE, card);
    assert_kernels_exist(include_str!("../host_experts.rs"), &ARCHITECTURES.map(compile));
}
