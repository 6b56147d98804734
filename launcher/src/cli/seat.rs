//! This launcher's part among the machines that run a command.

use std::cell::Cell;
use std::path::{self, Path};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::exit::Failure;
use crate::devices::{DeviceOptions, Machine, OtherMachine, Replicas};
use crate::engine::EngineDevices;
use crate::ranks::cluster::{
    self, ClusterOptions, Hello, Leader, Place, Purpose, RankRole, RankSetup,
};

/// Launchers are started at about the same time.
const LAST_CALL: Duration = Duration::from_secs(3);

/// That of a launcher which runs the command itself: it is alone, or the first.
pub struct Seat {
    place: Option<Place>,
    devices: DeviceOptions,
    models: Vec<String>,
    was_opened: Cell<bool>,
}

impl Seat {
    /// Any other machine lends its devices until the first has ended, and then gets `None`.
    pub fn take(
        cluster: &ClusterOptions,
        devices: &DeviceOptions,
        setup: RankSetup,
    ) -> Result<Option<Self>> {
        let place = cluster.place().map_err(Failure::from)?;
        let models = setup.models.iter().map(|name| as_in_loads(name)).collect();
        let seat = Self { place, devices: devices.clone(), models, was_opened: false.into() };
        let Some(place) = seat.place.as_ref().filter(|place| place.number > 0) else {
            return Ok(Some(seat));
        };
        let begin = |roster, leader, post| RankRole::new(setup.clone(), roster, leader, post);
        cluster::follow(place, &seat.hello(place)?, begin).map_err(Failure::from)?;
        Ok(None)
    }

    /// Finds the devices, which means waiting for any other machines.
    pub fn open(&self, replicas: Replicas) -> Result<EngineDevices> {
        self.was_opened.set(true);
        let leader = self.place.as_ref().map(|place| self.gather(place)).transpose()?;
        let machine = match &leader {
            Some(leader) => leader.roster().machine(),
            None => replicas.survey(&self.devices, &OtherMachine::default())?,
        };
        Ok(EngineDevices { machine: replicas.divide(machine)?, leader })
    }

    fn gather(&self, place: &Place) -> Result<Arc<Leader>> {
        Ok(Leader::gather(place, self.hello(place)?).map_err(Failure::from)?)
    }

    fn hello(&self, place: &Place) -> Result<Hello> {
        let machine = Machine::discover(&self.devices)?;
        let hello = Hello::new(Purpose::Ranks, place, &machine, self.devices.share_gpu);
        Ok(Hello { models: self.models.clone(), ..hello })
    }
}

/// A leader that fails before it has met the others calls them, so that they learn why.
impl Drop for Seat {
    fn drop(&mut self) {
        let is_unmet = |place: &mut Place| place.number == 0 && !self.was_opened.get();
        if let Some(mut place) = self.place.take_if(is_unmet) {
            place.patience = place.patience.min(LAST_CALL);
            let _ = self.gather(&place);
        }
    }
}

/// A load names a folder's files by their absolute paths.
fn as_in_loads(model: &str) -> String {
    let folder = path::absolute(model).ok().filter(|_| Path::new(model).is_dir());
    folder.map_or(model.into(), |folder| folder.to_string_lossy().into_owned())
}
