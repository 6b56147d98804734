//! Runs a node's image tasks on our engine.

use crynux_protocol::diffusion::{Image, Safety};

use super::{Native, ensure_engine, run_cancellable};
use crate::crynux::node::NodeOptions;
use crate::crynux::node::route::Parity;
use crate::crynux::task::image_task::ImageTask;
use crate::crynux::task::{RunError, TaskError};
use crate::crynux::verify::{Conditions, Features, RunContext};
use crate::crynux::wire::frames::ImageModelName;
use crate::imagegen::{GeneratedImages, ImageModel, PreparedImageTask};
use crate::models::hub::{self, DiffusionAsset, HubOptions};

impl Native {
    /// [`Self::examine`] for an image task.
    pub fn examine_images(
        &mut self,
        args: &str,
        stock_version: Option<&str>,
    ) -> Result<(Parity, PreparedImageTask), TaskError> {
        self.begin_task(stock_version)?;
        let request = ImageTask::parse(args)?.request;
        let (machine, name) = (self.machine_for_task()?, &request.spec.base);
        let NodeOptions { plan, engine, records, hub, .. } = &self.options;
        let image_model = match self.image_model.take().filter(|it| it.matches(&request.spec, hub))
        {
            Some(known) => known,
            None => ImageModel::for_request(&request, &machine, plan, hub)?,
        };
        let image_model = &*self.image_model.insert(image_model);
        self.tracker.iter().for_each(|tracker| tracker.name_model(&image_model.model, name));
        let prepared = image_model.prepare(&request)?;
        let parity = match stock_version {
            None => Parity::Unverified("--unverified is given".into()),
            Some(stock_version) => {
                let context = RunContext { machine: &machine, plan, engine, stock_version };
                let features = Features::of_images(&request, &prepared);
                super::parity_from_records(
                    records,
                    Conditions::of_pipeline(image_model, context),
                    &features,
                )
            }
        };
        Ok((parity, prepared))
    }

    pub fn generate_images(
        &mut self,
        prepared: PreparedImageTask,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<GeneratedImages, TaskError> {
        let machine = self.machine()?.clone();
        let engine =
            ensure_engine(&mut self.engine, &machine, &self.options, self.tracker.as_ref());
        let running = prepared.submit(engine).map_err(RunError::from);
        let outcome = running.and_then(|it| Ok(run_cancellable(cancelled, || it.finish(drop))??));
        let generated = self.finish_task(outcome, cancelled)?;
        let images = &generated.completion.images;
        // A close call could go the other way on the stock worker, and black is far from any image.
        if self.has_delegate && images.iter().any(|image| image.safety != Safety::Clear) {
            return Err(TaskError::execution("the safety checker has flagged an image, or nearly"));
        }
        // An error would only add a restart.
        if images.iter().all(Image::is_flagged) {
            tracing::warn!(
                "the safety checker has turned every image black, so the node will drop the result"
            );
        }
        Ok(generated)
    }
}

/// [`super::download`] for an image model. We run no ControlNet, but a node may want one before it
/// joins.
pub fn download_images(
    model: &ImageModelName,
    options: &HubOptions,
    cancelled: &dyn Fn() -> bool,
) -> Result<(), TaskError> {
    let (model, options) = (model.clone(), options.clone());
    let fetch = move || {
        let variant = model.variant.as_deref();
        let part = match model.kind.as_str() {
            "base" => DiffusionAsset::Pipeline { variant },
            "controlnet" => DiffusionAsset::Network { variant },
            "lora" => DiffusionAsset::Lora { file: None },
            _ => return Err(TaskError::execution("the model's type is not known")),
        };
        hub::download_asset(&model.id, part, &options).map_err(TaskError::execution)
    };
    run_cancellable(cancelled, fetch)?.map(drop)
}
