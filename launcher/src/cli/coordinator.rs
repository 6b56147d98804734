//! Decides whether this launcher runs the command or follows a leader, and finds its devices.

use std::cell::Cell;
use std::path::{self, Path};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::exit::Failure;
use crate::devices::{DeviceOptions, Machine, OtherMachine, Replicas};
use crate::engine::EngineDevices;
use crate::ranks::cluster::{
    self, ClusterConfig, ClusterOptions, Hello, Leader, Purpose, RankRole, RankSetup,
};

/// How long a failed leader waits for its followers. Launchers start at about the same time.
const FAILURE_NOTICE_TIMEOUT: Duration = Duration::from_secs(3);

/// A launcher that runs the command itself, either alone or as the leader of several machines.
pub struct Coordinator {
    cluster_config: Option<ClusterConfig>,
    devices: DeviceOptions,
    models: Vec<String>,
    has_gathered: Cell<bool>,
}

impl Coordinator {
    /// A follower runs ranks for the leader until the leader has ended, and then gets `None`.
    pub fn lead_or_follow(
        cluster: &ClusterOptions,
        devices: &DeviceOptions,
        setup: RankSetup,
    ) -> Result<Option<Self>> {
        let cluster_config = cluster.config().map_err(Failure::from)?;
        let models = setup.models.iter().map(|name| absolute_if_local(name)).collect();
        let coordinator =
            Self { cluster_config, devices: devices.clone(), models, has_gathered: false.into() };
        let Some(cluster_config) =
            coordinator.cluster_config.as_ref().filter(|cluster_config| cluster_config.number > 0)
        else {
            return Ok(Some(coordinator));
        };
        let new_role =
            |slots, leader, send_event| RankRole::new(setup.clone(), slots, leader, send_event);
        cluster::follow(cluster_config, &coordinator.hello(cluster_config)?, new_role)
            .map_err(Failure::from)?;
        Ok(None)
    }

    /// Finds the devices, which means waiting for any other machines.
    pub fn discover_devices(&self, replicas: Replicas) -> Result<EngineDevices> {
        self.has_gathered.set(true);
        let leader = self
            .cluster_config
            .as_ref()
            .map(|cluster_config| self.gather(cluster_config))
            .transpose()?;
        let machine = match &leader {
            Some(leader) => leader.cluster_slots().machine(),
            None => replicas.discover(&self.devices, &OtherMachine::default())?,
        };
        Ok(EngineDevices { leader, ..replicas.divide(machine)?.into() })
    }

    fn gather(&self, cluster_config: &ClusterConfig) -> Result<Arc<Leader>> {
        Ok(Leader::wait_for_followers(cluster_config, self.hello(cluster_config)?)
            .map_err(Failure::from)?)
    }

    fn hello(&self, cluster_config: &ClusterConfig) -> Result<Hello> {
        let machine = Machine::discover(&self.devices)?;
        let hello = Hello::new(Purpose::Ranks, cluster_config, &machine, self.devices.share_gpu);
        Ok(Hello { models: self.models.clone(), ..hello })
    }
}

/// A leader that fails before the rendezvous still holds it, so that the followers learn why.
impl Drop for Coordinator {
    fn drop(&mut self) {
        let has_not_gathered = |cluster_config: &mut ClusterConfig| {
            cluster_config.number == 0 && !self.has_gathered.get()
        };
        if let Some(mut cluster_config) = self.cluster_config.take_if(has_not_gathered) {
            cluster_config.rendezvous_timeout =
                cluster_config.rendezvous_timeout.min(FAILURE_NOTICE_TIMEOUT);
            let _ = self.gather(&cluster_config);
        }
    }
}

/// A load request names a local model's files by their absolute paths.
fn absolute_if_local(model: &str) -> String {
    let path = path::absolute(model).ok().filter(|_| Path::new(model).exists());
    path.map_or(model.into(), |path| path.to_string_lossy().into_owned())
}
