//! The machine as `gpus` reports it, with its cards' live figures.

use serde::Serialize;

use crate::devices::{
    Card, DeviceOptions, GpusReport, Machine, OtherMachine, Reading, Telemetry, gpus_report,
};

pub(super) struct Hardware {
    report: Result<GpusReport, String>,
    processor: Option<String>,
    telemetry: Telemetry,
}

#[derive(Debug, Serialize)]
pub(super) struct MachineView {
    name: String,
    /// The name and the VRAM that a Crynux node gives the network.
    node_name: Option<String>,
    vram_gib: u64,
    reason: String,
    /// The CPU's model name, if ranks run on it.
    processor: Option<String>,
    pub cards: Vec<CardView>,
}

#[derive(Debug, Serialize)]
pub(super) struct CardView {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    /// Why the card is not used.
    pub ignored: Option<String>,
    pub reading: Option<Reading>,
    /// Why there is no reading.
    unread: Option<String>,
}

impl Hardware {
    pub fn discover(
        devices: &DeviceOptions,
        machine: Option<&Machine>,
        allows_tensor_parallel: bool,
    ) -> Self {
        let report = gpus_report(devices, &OtherMachine::default(), allows_tensor_parallel);
        let uuids = report.iter().flat_map(cards).map(|(card, _)| card.uuid.clone());
        Self {
            telemetry: Telemetry::start(uuids.filter(|uuid| !uuid.is_empty()).collect()),
            report: report.map_err(|error| error.to_string()),
            processor: machine.filter(|it| !it.is_cuda()).map(|it| it.slots[0].name.clone()),
        }
    }

    pub fn view(&self) -> MachineView {
        let card = |(card, ignored): (&Card, Option<&str>)| {
            let reading = self.telemetry.read(&card.uuid);
            CardView {
                index: card.index,
                uuid: card.uuid.clone(),
                name: card.name.clone(),
                ignored: ignored.map(Into::into),
                reading: reading.as_ref().ok().copied(),
                unread: reading.err(),
            }
        };
        let report = self.report.as_ref();
        MachineView {
            name: report.map_or("No usable device", |report| &report.name).into(),
            node_name: report.ok().and_then(|report| report.node_name.clone()),
            vram_gib: report.map_or(0, |report| report.vram_gib),
            reason: report.map_or_else(Clone::clone, |report| report.reason.clone()),
            processor: self.processor.clone(),
            cards: report.into_iter().flat_map(cards).map(card).collect(),
        }
    }
}

/// The selected cards, and then the ignored ones with the reason.
fn cards(report: &GpusReport) -> impl Iterator<Item = (&Card, Option<&str>)> {
    let ignored = report.ignored.iter().map(|it| (&it.card, Some(it.reason.as_str())));
    report.selected.iter().map(|card| (card, None)).chain(ignored)
}
