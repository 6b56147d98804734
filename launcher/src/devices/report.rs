//! What `gpus` prints.

use std::fmt;

use serde::Serialize;

use super::discovery::{Discovered, discover_devices};
use super::selection::{Ignored, Selection};
use super::{Card, DeviceError, DeviceOptions, OtherMachine, Platform, cpu};
use crate::util::units::{Bytes, count};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GpusReport {
    /// A name such as `2x NVIDIA GeForce RTX 4090 TP`, or `CPU` where no card is selected.
    pub name: String,
    pub vram_mib: u64,
    pub selected: Vec<Card>,
    pub ignored: Vec<Ignored>,
    /// `cuda` or `cpu`.
    pub device: &'static str,
    pub platform: &'static str,
    /// Whether models that divide evenly run tensor parallel on these cards.
    pub tensor_parallel: bool,
    pub reason: String,
    /// The name and the VRAM that a Crynux node gives the network.
    pub node_name: Option<String>,
    pub vram_gib: u64,
}

pub fn gpus_report(
    options: &DeviceOptions,
    other: &OtherMachine,
    tensor_parallel_allowed: bool,
) -> Result<GpusReport, DeviceError> {
    let platform = other.platform.unwrap_or_else(Platform::detect);
    Ok(match discover_devices(options, other)? {
        Discovered::Cuda(selection) => {
            GpusReport::of_cards(selection, platform, tensor_parallel_allowed)
        }
        Discovered::Cpu { reason } => GpusReport::of_cpu(options, platform, reason),
    })
}

impl GpusReport {
    fn of_cards(selection: Selection, platform: Platform, tensor_parallel_allowed: bool) -> Self {
        let Selection { selected, ignored } = selection;
        let (tensor_parallel, reason) = match (selected.len(), platform) {
            (1, _) => (false, "one card holds the whole model"),
            (_, Platform::Windows) => {
                (false, "device map, since Windows has no tensor parallelism")
            }
            _ if !tensor_parallel_allowed => (false, "device map, as requested"),
            _ => (true, "tensor parallel for models that divide evenly among the cards"),
        };
        let name = match selected.len() {
            1 => selected[0].name.clone(),
            cards if tensor_parallel => format!("{cards}x {} TP", selected[0].name),
            cards => format!("{cards}x {}", selected[0].name),
        };
        let vram_mib: u64 = selected.iter().map(|card| card.total_mib).sum();
        GpusReport {
            node_name: Some(format!("{name}+{}", platform.node_suffix())),
            name,
            vram_mib,
            vram_gib: vram_mib.div_ceil(1024),
            selected,
            ignored,
            device: "cuda",
            platform: platform.node_suffix(),
            tensor_parallel,
            reason: reason.into(),
        }
    }

    fn of_cpu(options: &DeviceOptions, platform: Platform, why: &str) -> Self {
        let slots = cpu::slots(options);
        let (ranks, memory) = (count(slots.len(), "rank"), Bytes(slots[0].free_bytes));
        GpusReport {
            name: "CPU".into(),
            vram_mib: 0,
            selected: Vec::new(),
            ignored: Vec::new(),
            device: "cpu",
            platform: platform.node_suffix(),
            tensor_parallel: false,
            reason: format!("{why}, so models run on the CPU ({ranks}, {memory} free for each)"),
            node_name: None,
            vram_gib: 0,
        }
    }
}

/// A table of every card and a summary, with no final newline.
impl fmt::Display for GpusReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(node_name) = &self.node_name else {
            return write!(f, "No GPU is selected: {}.", self.reason);
        };
        let selected = self.selected.iter().map(|card| (card, "selected".to_owned()));
        let ignored = self.ignored.iter().map(|it| (&it.card, format!("ignored: {}", it.reason)));
        let rows: Vec<_> = selected.chain(ignored).collect();
        let width = |text: fn(&Card) -> &str| {
            rows.iter().map(|(card, _)| text(card).chars().count()).fold("Name".len(), usize::max)
        };
        let (names, uuids) = (width(|card| &card.name), width(|card| &card.uuid));

        writeln!(f, "GPU  {:names$}  {:uuids$}  Free MiB  Total MiB  Status", "Name", "UUID")?;
        for (Card { index, name, uuid, free_mib, total_mib, .. }, status) in &rows {
            write!(f, "{index:>3}  {name:names$}  {uuid:uuids$}  ")?;
            writeln!(f, "{free_mib:>8}  {total_mib:>9}  {status}")?;
        }
        writeln!(f, "\nSelection    {}, {} MiB", self.name, self.vram_mib)?;
        writeln!(f, "Mode         {}", self.reason)?;
        write!(f, "Crynux node  {node_name}, {} GB", self.vram_gib)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(cards: usize, platform: Platform, allowed: bool) -> GpusReport {
        let selected = Card::examples(&vec![("RTX 3080", 10_300); cards]);
        GpusReport::of_cards(Selection { selected, ignored: Vec::new() }, platform, allowed)
    }

    #[test]
    fn the_name_tells_count_executor_and_platform() {
        for (cards, platform, allowed, expected) in [
            (1, Platform::Linux, true, "RTX 3080+Linux"),
            (2, Platform::Docker, true, "2x RTX 3080 TP+docker"),
            (2, Platform::Linux, false, "2x RTX 3080+Linux"),
            (4, Platform::Windows, true, "4x RTX 3080+Windows"),
        ] {
            assert_eq!(report(cards, platform, allowed).node_name.unwrap(), expected);
        }
    }

    #[test]
    fn vram_is_summed_first_and_rounded_up_once() {
        let report = report(3, Platform::Linux, true);
        assert_eq!((report.vram_mib, report.vram_gib), (30_900, 31));
    }
}
