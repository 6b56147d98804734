//! How each pair of cards is connected, according to NVML.

use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::{Device, Nvml};
use serde::Serialize;

use crate::util::units::count;

/// `NVML_NVLINK_MAX_LINKS`. Querying a link that a card lacks is a harmless error.
const MAX_NVLINKS: u32 = 36;

#[derive(Clone, Debug, Serialize)]
pub struct Link {
    /// `nvidia-smi`'s indices.
    pub gpus: [u32; 2],
    /// How many NVLinks join the pair, directly or through a switch.
    pub nvlinks: usize,
    pub pcie_path: Option<PciePath>,
    /// Whether the driver advertises peer access, for reads and writes in both directions.
    pub advertised: Option<bool>,
}

impl Link {
    /// What joins the pair, in words.
    pub fn path(&self) -> Option<String> {
        let over_pcie = self.pcie_path.map(|path| match path {
            PciePath::Switch => "PCIe switch",
            PciePath::Switches => "PCIe switches",
            PciePath::HostBridge => "host bridge",
            PciePath::HostBridges => "host bridges",
            PciePath::NumaNodes => "across NUMA",
        });
        match self.nvlinks {
            0 => over_pcie.map(Into::into),
            links => Some(count(links, "NVLink")),
        }
    }
}

/// The farthest thing that PCIe traffic crosses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PciePath {
    Switch,
    Switches,
    HostBridge,
    HostBridges,
    NumaNodes,
}

struct Endpoint<'a> {
    index: u32,
    device: &'a Device<'a>,
    bus_id: Option<String>,
    /// The bus id at the far end of each active NVLink. A switch may have none.
    remotes: Vec<Option<String>>,
}

/// Describes each pair of `cards` once. Each card comes with its `nvidia-smi` index.
pub(super) fn links(nvml: &Nvml, cards: &[(u32, Device)]) -> Vec<Link> {
    let ends: Vec<_> = cards.iter().map(|(index, device)| Endpoint::read(*index, device)).collect();
    let mut links = Vec::new();
    for (position, a) in ends.iter().enumerate() {
        for b in &ends[position + 1..] {
            // This call consumes a handle.
            let other = nvml.device_by_index(b.index);
            let ancestor = other.and_then(|other| a.device.topology_common_ancestor(other));
            links.push(Link {
                gpus: [a.index, b.index],
                nvlinks: nvlinks(a, b, &ends),
                pcie_path: ancestor.ok().map(PciePath::from),
                advertised: advertised(a, b),
            });
        }
    }
    links
}

impl<'a> Endpoint<'a> {
    fn read(index: u32, device: &'a Device<'a>) -> Self {
        let links = (0..MAX_NVLINKS).map(|link| device.link_wrapper_for(link));
        let active = links.filter(|link| link.is_active().unwrap_or(false));
        let remotes = active.map(|link| link.remote_pci_info().ok().map(|pci| pci.bus_id));
        let bus_id = device.pci_info().ok().map(|pci| pci.bus_id);
        Self { index, device, bus_id, remotes: remotes.collect() }
    }

    fn links_to(&self, other: &Self) -> usize {
        self.remotes.iter().filter(|remote| remote.is_some() && **remote == other.bus_id).count()
    }

    fn supports_p2p(&self, other: &Self, capability: P2pCapabilitiesIndex) -> Option<bool> {
        let status = self.device.p2p_status(other.device, capability).ok()?;
        (status != P2pStatus::Unknown).then_some(status == P2pStatus::Ok)
    }
}

/// nvml-wrapper's `remote_device_type` drops the driver's answer. So links that lead to no selected
/// card are taken for links to a switch, if the driver says that NVLink joins the pair.
fn nvlinks(a: &Endpoint, b: &Endpoint, all: &[Endpoint]) -> usize {
    let links_to_switches = |end: &Endpoint| {
        end.remotes.len() - all.iter().map(|other| end.links_to(other)).sum::<usize>()
    };
    match a.links_to(b) {
        0 if a.supports_p2p(b, P2pCapabilitiesIndex::NvLink) == Some(true) => {
            links_to_switches(a).min(links_to_switches(b))
        }
        direct => direct,
    }
}

fn advertised(a: &Endpoint, b: &Endpoint) -> Option<bool> {
    let mut all = true;
    for capability in [P2pCapabilitiesIndex::Read, P2pCapabilitiesIndex::Write] {
        all &= a.supports_p2p(b, capability)? && b.supports_p2p(a, capability)?;
    }
    Some(all)
}

impl From<TopologyLevel> for PciePath {
    fn from(level: TopologyLevel) -> Self {
        match level {
            TopologyLevel::Internal | TopologyLevel::Single => Self::Switch,
            TopologyLevel::Multiple => Self::Switches,
            TopologyLevel::HostBridge => Self::HostBridge,
            TopologyLevel::Node => Self::HostBridges,
            TopologyLevel::System => Self::NumaNodes,
        }
    }
}
