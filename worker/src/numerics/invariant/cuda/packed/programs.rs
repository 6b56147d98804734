//! Compiles the kernels of each packed format that a stage has, and looks them up.

use std::collections::BTreeMap;

use crynux_protocol::description::{Codes, DType, Format, Offset, RowFactor, Scale, TILE_ROWS};
use crynux_quant::{IQ4_VALUES, Tiles};
use tch::Kind;

use super::super::prefill_matmul::{TILE_OUTPUTS, TILE_TOKENS};
use super::super::{abi, programs};
use super::tiling::{PackedTiling, group_columns, partials};
use crate::error::{Error, Result};
use crate::kernels::{Build, Source, source};
use crate::numerics::invariant::stage::Stage;
use crate::sys::cuda::Card;
use crate::sys::kernel::{Kernel, Module};

/// How many tiles a block of `add_partials` takes.
pub const ADDED_TILES: usize = 16;

const HEADERS: [Source; 6] = [
    source!("../../kernels/", "packed.cuh", abi::PackedMatrix),
    source!("../../kernels/", "packed_sums.cuh"),
    source!("../../kernels/", "packed_narrow.cuh"),
    source!("../../kernels/", "packed_persistent.cuh"),
    source!("../../kernels/", "packed_wide.cuh"),
    source!("../../kernels/", "packed_prefill.cuh"),
];
/// The last compiles only for a model with experts.
pub const SOURCES: [Source; 3] = [
    source!("../../kernels/", "packed_matmul.cu"),
    source!("../../kernels/", "packed_prefill.cu"),
    source!("../../kernels/", "packed_experts.cu"),
];

/// By format and columns of a block.
pub struct PackedPrograms(BTreeMap<(Format, usize), FormatKernels>);

pub struct FormatKernels {
    pub decode: Vec<(PackedTiling, Kernel)>,
    pub add_partials: Kernel,
    pub prefill: Kernel,
    pub dequantize: Kernel,
    pub look_up_rows: Kernel,
    pub permute_columns: Kernel,
    pub experts: Option<ExpertKernels>,
}

pub struct ExpertKernels {
    pub decode: Vec<(PackedTiling, Kernel)>,
    pub prefill: Kernel,
}

fn key(layout: &Tiles) -> (Format, usize) {
    (layout.format, layout.layout.columns)
}

/// The size of `PrefillShared`, which checks it.
fn prefill_shared_bytes(layout: &Tiles) -> usize {
    let pitch = (layout.layout.columns / 2).min(64) + 8;
    3 * TILE_TOKENS * pitch * 2 + 2 * TILE_OUTPUTS / TILE_ROWS * layout.layout.bytes
}

/// Adds a format to the build of a model's other kernels.
pub fn with_format(build: Build, layout: Tiles, architecture: u32) -> Build {
    let Tiles { format, layout: block, .. } = layout;
    let codes = match format.codes {
        Codes::Integer { .. } => "INTEGER",
        Codes::E4m3 => "E4M3",
        Codes::E2m1 => "E2M1",
        Codes::Iq4 => "IQ4",
    };
    let scale = match format.groups.map(|groups| groups.scale) {
        None => "NO_SCALE",
        Some(Scale::Float(DType::Float32)) => "SCALE_F32",
        Some(Scale::Float(DType::Float16)) => "SCALE_F16",
        Some(Scale::Float(DType::BFloat16)) => "SCALE_BF16",
        Some(Scale::E8m0) => "SCALE_E8M0",
        Some(Scale::E4m3) => "SCALE_E4M3",
        Some(Scale::Nested) => "NESTED",
        Some(Scale::NestedNibble) => "NESTED_NIBBLE",
    };
    let offset = match format.offset() {
        Offset::None => "NO_OFFSET",
        Offset::ZeroPoint => "ZERO_POINT",
        Offset::Minimum => "MINIMUM",
    };
    let row_factor = match format.row_factor {
        None => "NO_FACTOR",
        Some(RowFactor::Multiplies) => "MULTIPLIES",
        Some(RowFactor::Divides) => "DIVIDES",
    };
    let iq4 = IQ4_VALUES.map(|value| value as u8 ^ 0x80);
    let iq4 = iq4.as_chunks().0.iter().map(|&word| format!("{}u", u32::from_le_bytes(word)));
    let kernels = |all: Vec<_>| Vec::from_iter(all.iter().map(PackedTiling::to_string)).join(" ");
    let [low_bits, high_bits] = format.codes.planes();
    build
        .with_headers(&HEADERS)
        .define("CODES", codes)
        .define("LOW_BITS", low_bits)
        .define("HIGH_BITS", high_bits)
        .define("GROUP", group_columns(&layout))
        .define("SCALE", scale)
        .define("OFFSET", offset)
        .define("ROW_FACTOR", row_factor)
        .define("BLOCK_COLUMNS", block.columns)
        .define("SCALES_AT", block.scales)
        .define("OFFSETS_AT", block.offsets)
        .define("MULTIPLIERS_AT", block.multipliers)
        .define("BLOCK_BYTES", block.bytes)
        .define("IQ4_TABLE", Vec::from_iter(iq4).join(","))
        .define("PARTIALS", partials(&layout))
        .define("ADDED_TILES", ADDED_TILES)
        .define("PREFILL_SHARED_BYTES", prefill_shared_bytes(&layout))
        .define("PACKED_KERNELS", kernels(PackedTiling::all(layout, architecture)))
        .define("PACKED_EXPERT_KERNELS", kernels(PackedTiling::for_experts(layout, architecture)))
}

impl PackedPrograms {
    pub fn load(card: Card, stage: &Stage, layouts: impl Iterator<Item = Tiles>) -> Result<Self> {
        let layouts = BTreeMap::from_iter(layouts.map(|layout| (key(&layout), layout)));
        if stage.kind == Kind::Float && !layouts.is_empty() {
            return Err(Error::configuration(
                "on a GPU, a quantised model computes in float16 or bfloat16, and not in float32",
            ));
        }
        let architecture = card.architecture()?;
        let common = programs::build(&stage.model, stage.kind, architecture)?;
        let builds = layouts.values().map(|&it| with_format(common.clone(), it, architecture));
        let builds = Vec::from_iter(builds);
        let sources = &SOURCES[..SOURCES.len() - usize::from(stage.common.experts.is_none())];
        let all = builds.iter().flat_map(|build| sources.iter().map(move |&it| (build, it)));
        let modules = Build::load_each(card, &Vec::from_iter(all))?;
        let formats = layouts.into_iter().zip(modules.chunks(sources.len()));
        let kernels = formats.map(|((key, layout), modules)| {
            Ok((key, FormatKernels::look_up(modules, layout, architecture)?))
        });
        kernels.collect::<Result<_>>().map(Self)
    }

    pub fn of(&self, layout: &Tiles) -> Result<&FormatKernels> {
        let kernels = self.0.get(&key(layout));
        kernels.ok_or_else(|| Error::fault(format!("{:?} has no kernels", layout.format)))
    }
}

impl FormatKernels {
    /// `modules` are those of [`SOURCES`].
    fn look_up(modules: &[Module], layout: Tiles, architecture: u32) -> Result<Self> {
        let of_each = |module: &Module, tilings: Vec<PackedTiling>| -> Result<Vec<_>> {
            let kernel =
                |it: PackedTiling| module.kernel(&it.name())?.with_shared_memory(it.shared_bytes());
            tilings.into_iter().map(|tiling| Ok((tiling, kernel(tiling)?))).collect()
        };
        let (decode, prefill, bytes) = (&modules[0], &modules[1], prefill_shared_bytes(&layout));
        let experts = modules.get(2).map(|module| -> Result<_> {
            Ok(ExpertKernels {
                decode: of_each(module, PackedTiling::for_experts(layout, architecture))?,
                prefill: module
                    .kernel("packed_expert_prefill_matmul")?
                    .with_shared_memory(bytes)?,
            })
        });
        Ok(Self {
            decode: of_each(decode, PackedTiling::all(layout, architecture))?,
            add_partials: decode.kernel("add_partials")?,
            prefill: prefill.kernel("packed_prefill_matmul")?.with_shared_memory(bytes)?,
            dequantize: prefill.kernel("dequantize")?,
            look_up_rows: prefill.kernel("look_up_rows")?,
            permute_columns: prefill.kernel("permute_columns")?,
            experts: experts.transpose()?,
        })
    }
}
