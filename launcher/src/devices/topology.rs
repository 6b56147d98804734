//! How each pair of cards is joined, by NVML's account.

use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::{Device, Nvml};
use serde::Serialize;

/// `NVML_NVLINK_MAX_LINKS`. Asking after a link that a card lacks is an error, and harmless.
const MOST_NVLINKS: u32 = 36;

#[derive(Clone, Debug, Serialize)]
pub struct Link {
    /// `nvidia-smi`'s indices.
    pub gpus: [u32; 2],
    /// Direct, or through a switch.
    pub nvlinks: usize,
    pub pcie_path: Option<PciePath>,
    /// Whether each is said to read and write the other's memory.
    pub advertised: Option<bool>,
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

struct End<'a> {
    index: u32,
    device: &'a Device<'a>,
    bus_id: Option<String>,
    /// The bus id at the far end of each active NVLink. A switch may have none.
    remotes: Vec<Option<String>>,
}

/// Every pair once, of cards that come with their indices.
pub(super) fn links(nvml: &Nvml, cards: &[(u32, Device)]) -> Vec<Link> {
    let ends: Vec<_> = cards.iter().map(|(index, device)| End::read(*index, device)).collect();
    let mut links = Vec::new();
    for (place, a) in ends.iter().enumerate() {
        for b in &ends[place + 1..] {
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

impl<'a> End<'a> {
    fn read(index: u32, device: &'a Device<'a>) -> Self {
        let links = (0..MOST_NVLINKS).map(|link| device.link_wrapper_for(link));
        let active = links.filter(|link| link.is_active().unwrap_or(false));
        let remotes = active.map(|link| link.remote_pci_info().ok().map(|pci| pci.bus_id));
        let bus_id = device.pci_info().ok().map(|pci| pci.bus_id);
        Self { index, device, bus_id, remotes: remotes.collect() }
    }

    fn links_to(&self, other: &Self) -> usize {
        self.remotes.iter().filter(|remote| remote.is_some() && **remote == other.bus_id).count()
    }

    fn offers(&self, other: &Self, capability: P2pCapabilitiesIndex) -> Option<bool> {
        let status = self.device.p2p_status(other.device, capability).ok()?;
        (status != P2pStatus::Unknown).then_some(status == P2pStatus::Ok)
    }
}

/// nvml-wrapper's `remote_device_type` drops the driver's answer. So links that lead to no selected
/// card are taken for links to a switch, if the driver says that NVLink joins the pair.
fn nvlinks(a: &End, b: &End, all: &[End]) -> usize {
    let elsewhere =
        |end: &End| end.remotes.len() - all.iter().map(|other| end.links_to(other)).sum::<usize>();
    match a.links_to(b) {
        0 if a.offers(b, P2pCapabilitiesIndex::NvLink) == Some(true) => {
            elsewhere(a).min(elsewhere(b))
        }
        direct => direct,
    }
}

fn advertised(a: &End, b: &End) -> Option<bool> {
    let mut all = true;
    for capability in [P2pCapabilitiesIndex::Read, P2pCapabilitiesIndex::Write] {
        all &= a.offers(b, capability)? && b.offers(a, capability)?;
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
