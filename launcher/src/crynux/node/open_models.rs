//! The models of the latest tasks, kept open so that a task does not wait for its tokenizer.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::NodeOptions;
use crate::crynux::task::{ModelKey, StockLlm, TaskError};
use crate::devices::Machine;
use crate::imagegen::{ImageModel, ImageRequest};
use crate::models::hub::{self, FetchScope};

/// Of each kind. A large tokenizer takes about 100 MB.
const MAX_MODELS: usize = 4;

#[derive(Default)]
pub struct OpenModels {
    llms: Recent<(ModelKey, StockLlm)>,
    pipelines: Recent<ImageModel>,
}

impl OpenModels {
    pub fn llm(
        &self,
        key: &ModelKey,
        machine: &Machine,
        NodeOptions { plan, hub, .. }: &NodeOptions,
    ) -> Result<Arc<(ModelKey, StockLlm)>, TaskError> {
        // A download may have moved the model's name to another revision, or replaced a file.
        let folder = hub::fetch(&key.name, FetchScope::Config, &key.hub_options(hub)).ok();
        let is_wanted = |(known, llm): &(ModelKey, StockLlm)| {
            (known, Some(llm.base.folder())) == (key, folder.as_deref())
                && llm.base.files.check().is_ok()
        };
        let open = || Ok((key.clone(), StockLlm::open(key, machine, plan, hub)?));
        self.llms.find_or(machine, is_wanted, open)
    }

    pub fn pipeline(
        &self,
        request: &ImageRequest,
        machine: &Machine,
        NodeOptions { plan, hub, .. }: &NodeOptions,
    ) -> Result<Arc<ImageModel>, TaskError> {
        let open = || Ok(ImageModel::for_request(request, machine, plan, hub)?);
        self.pipelines.find_or(machine, |known| known.matches(&request.spec, hub), open)
    }
}

/// Each model with the machine that it was planned for, the latest first.
struct Recent<T>(Mutex<Vec<(Machine, Arc<T>)>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Recent<T> {
    /// Holds no lock while it reads files, so that an abandoned replay delays no task.
    fn find_or(
        &self,
        machine: &Machine,
        is_wanted: impl Fn(&T) -> bool,
        open: impl FnOnce() -> Result<T, TaskError>,
    ) -> Result<Arc<T>, TaskError> {
        let known = self.lock().clone();
        let found =
            known.into_iter().find(|(planned, model)| planned == machine && is_wanted(model));
        let model = found.map_or_else(|| open().map(Arc::new), |(_, model)| Ok(model))?;
        let mut known = self.lock();
        known.retain(|(planned, other)| planned == machine && !Arc::ptr_eq(other, &model));
        known.insert(0, (machine.clone(), model.clone()));
        known.truncate(MAX_MODELS);
        Ok(model)
    }

    fn lock(&self) -> MutexGuard<'_, Vec<(Machine, Arc<T>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
