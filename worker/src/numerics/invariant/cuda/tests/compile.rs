//! Compiles every kernel source, which also checks the layouts in `abi.rs`. This needs no card.

use crynux_protocol::description::{Activation, Description, Positions};
use crynux_quant::Tiles;
use crynux_quant::random::SAMPLE_FORMATS;
use tch::Kind;

use super::super::packed::programs as packed;
use super::super::programs;
use super::{against_cpu, model};
use crate::kernels::Source;
use crate::kernels::test_support::{ARCHITECTURES, assert_compiles, assert_kernels_exist};

fn compile(model: &Description, kind: Kind, architecture: u32, sources: &[Source]) -> Vec<Vec<u8>> {
    let build = programs::build(model, kind, architecture);
    sources.iter().map(|&source| assert_compiles(&build, source, architecture)).collect()
}

#[test]
fn every_kernel_compiles_for_every_card() {
    let odd = Description {
        hidden: 50,
        head_dim: 10,
        positions: Positions::Learned,
        gated_mlp: false,
        activation: Activation::GeluNew,
        ..model(None)
    };
    let builds = ARCHITECTURES.map(|architecture| (model(None), Kind::BFloat16, architecture));
    let others =
        [(model(None), Kind::Half, 86), (model(None), Kind::Float, 120), (odd, Kind::Half, 89)];
    for (model, kind, architecture) in builds.into_iter().chain(others) {
        compile(&model, kind, architecture, &programs::SOURCES);
    }
}

#[test]
fn the_newer_blocks_compile_for_every_card() {
    let [token, _, _, _, attention, _] = programs::SOURCES;
    let sources = [token, programs::EXPERTS[0], programs::LINEAR_ATTENTION[0]];
    for architecture in ARCHITECTURES {
        compile(&against_cpu::modern(), Kind::BFloat16, architecture, &sources);
    }
    compile(&against_cpu::uneven(), Kind::Half, 86, &sources);
    compile(&against_cpu::modern(), Kind::Float, 120, &sources);
    for model in [against_cpu::modern(), against_cpu::uneven()] {
        compile(&model, Kind::BFloat16, 90, &[attention]);
    }
}

#[test]
fn every_kernel_that_is_looked_up_exists() {
    let (model, [_, _, _, _, attention, _]) = (against_cpu::modern(), programs::SOURCES);
    let all = [&programs::SOURCES[..], &programs::EXPERTS, &programs::LINEAR_ATTENTION].concat();
    let mut binaries = compile(&model, Kind::BFloat16, 86, &all);
    // Attention without tensor cores is compiled in place of the other kernels, not beside them.
    binaries.extend(compile(&model, Kind::Float, 86, &[attention]));
    assert_kernels_exist(include_str!("../programs.rs"), &binaries);
}

/// Each format takes turns at the cards, dtypes and depths, since all of them would take minutes.
#[test]
fn every_packed_format_compiles() {
    let (model, kinds) = (against_cpu::modern(), [Kind::BFloat16, Kind::Half].into_iter().cycle());
    let cases =
        kinds.zip(ARCHITECTURES.into_iter().cycle()).zip([96, 128, 256].into_iter().cycle());
    for (index, (format, ((kind, architecture), depth))) in
        SAMPLE_FORMATS.into_iter().zip(cases).enumerate()
    {
        let common = programs::build(&model, kind, architecture);
        let build = packed::with_format(common, Tiles::new(format, depth), architecture);
        let sources = &packed::SOURCES[..];
        let binaries =
            Vec::from_iter(sources.iter().map(|&it| assert_compiles(&build, it, architecture)));
        if index == 0 {
            assert_kernels_exist(include_str!("../packed/programs.rs"), &binaries);
        }
    }
}
