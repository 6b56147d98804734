//! A short hash of the choices in a plan that change results: the architecture, the formats of the
//! weights and the cache, the dtype, the numerics, the release of transformers, the kinds of device
//! and any split that is summed over.
//!
//! It covers neither the weights, nor the build, nor libtorch and the driver. `serve`'s
//! `system_fingerprint` and `verify`'s records add those.

use std::collections::BTreeSet;
use std::iter::repeat_n;

use crynux_protocol::description::{DType, Description};
use crynux_protocol::diffusion::Pipeline;
use crynux_protocol::message::Device;
use crynux_protocol::plan::{CacheDType, Mode, RankPlan, Transformers};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::options::PlanOptions;
use crate::devices::Machine;

pub fn fingerprint(
    model: &Description,
    dtype: DType,
    options: &PlanOptions,
    mode: Mode,
    ranks: &[RankPlan],
    machine: &Machine,
) -> String {
    let (numerics, transformers) = (options.numerics(), options.transformers());
    let architecture = Description { family: String::new(), ..model.clone() };
    let split_matters = !numerics.is_split_invariant();
    // A device map of any size computes what one rank does.
    let all_reduce_size = if numerics.all_reduces(mode) { ranks.len() } else { 1 };
    let kind = |rank: &RankPlan| {
        let slot = &machine.slots[rank.slot];
        match slot.device {
            Device::Cpu { threads } => (&slot.name, split_matters.then_some(threads)),
            Device::Cuda { .. } => (&slot.name, None),
        }
    };
    let devices: BTreeSet<_> = ranks.iter().map(kind).collect();
    let inputs =
        (env!("CARGO_PKG_VERSION"), architecture, dtype, numerics, all_reduce_size, &devices);
    let mut hash = Sha256::new_with_prefix(encode(&inputs));
    machine.ring_cards(numerics, mode, ranks).iter().for_each(|uuid| hash.update(encode(uuid)));
    if options.kv_cache != CacheDType::Model {
        hash.update(encode(&options.kv_cache));
    }
    let splits_head = ranks[0].vocab.len() < model.vocab;
    let releases_differ = model.has_linear_attention() || model.vision.is_some() || splits_head;
    if releases_differ && transformers != Transformers::default() {
        hash.update(encode(&transformers));
    }
    // Different card models round differently, so it matters which of them computes what.
    if devices.len() > 1 {
        let parts = |rank: &RankPlan| match mode {
            Mode::TensorParallel => 1,
            Mode::DeviceMap => rank.layers.len() + usize::from(rank.samples),
        };
        let owners = ranks.iter().flat_map(|rank| repeat_n(kind(rank), parts(rank)));
        hash.update(encode(&(mode, owners.collect::<Vec<_>>())));
    }
    format!("{:.16x}", hash.finalize())
}

/// Images depend on neither the ranks nor their threads, as long as the cards are of one model.
pub fn pipeline_fingerprint(
    pipeline: &Pipeline,
    dtype: DType,
    ranks: &[RankPlan],
    machine: &Machine,
) -> String {
    let name = |rank: &RankPlan| &machine.slots[rank.slot].name;
    let devices: BTreeSet<_> = ranks.iter().map(name).collect();
    let owners = ranks.iter().filter(|_| devices.len() > 1).map(|rank| (name(rank), &rank.layers));
    let inputs = (env!("CARGO_PKG_VERSION"), pipeline, dtype, &devices, owners.collect::<Vec<_>>());
    format!("{:.16x}", Sha256::digest(encode(&inputs)))
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("plain data serialises")
}
