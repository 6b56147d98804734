//! Image tasks on our side.

use crynux_protocol::diffusion::{Image, Safety};

use super::{Native, started, unless};
use crate::crynux::node::NodeOptions;
use crate::crynux::node::route::Standing;
use crate::crynux::task::image_task::ImageTask;
use crate::crynux::task::{RunError, TaskError};
use crate::crynux::verify::{Conditions, Features, Setting};
use crate::crynux::wire::frames::ImageModelName;
use crate::imagegen::{GeneratedImages, ImageModel, PreparedImageTask};
use crate::models::hub::{self, HubOptions, Part};

impl Native {
    /// As [`Self::examine`].
    pub fn examine_images(
        &mut self,
        args: &str,
        stock_version: Option<&str>,
    ) -> Result<(Standing, PreparedImageTask), TaskError> {
        self.take_up(stock_version)?;
        let request = ImageTask::parse(args)?.request;
        let (machine, name) = (self.machine_for_task()?, &request.spec.base);
        let NodeOptions { plan, engine, records, hub, .. } = &self.options;
        let painter = match self.painter.take().filter(|it| it.matches(&request.spec, hub)) {
            Some(known) => known,
            None => ImageModel::for_request(&request, &machine, plan, hub)?,
        };
        let painter = &*self.painter.insert(painter);
        self.board.iter().for_each(|board| board.name_model(&painter.model, name));
        let commission = painter.prepare(&request)?;
        let standing = match stock_version {
            None => Standing::Unverified("--unverified is given".into()),
            Some(stock_version) => {
                let setting = Setting { machine: &machine, plan, engine, stock_version };
                let features = Features::of_images(&request, &commission);
                super::by_the_records(records, Conditions::of_pipeline(painter, setting), &features)
            }
        };
        Ok((standing, commission))
    }

    pub fn paint(
        &mut self,
        commission: PreparedImageTask,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<GeneratedImages, TaskError> {
        let machine = self.machine()?.clone();
        let engine = started(&mut self.engine, &machine, &self.options, self.board.as_ref());
        let painting = commission.submit(engine).map_err(RunError::from);
        let outcome = painting.and_then(|it| Ok(unless(cancelled, || it.finish(drop))??));
        let pictures = self.conclude(outcome, cancelled)?;
        let images = &pictures.completion.images;
        // A close call could go the other way there, and black is far from any picture.
        if self.has_delegate && images.iter().any(|image| image.safety != Safety::Clear) {
            return Err(TaskError::execution("the safety checker has flagged an image, or nearly"));
        }
        // An error would only add a restart.
        if images.iter().all(Image::is_flagged) {
            tracing::warn!(
                "the safety checker has turned every image black, so the node will drop the result"
            );
        }
        Ok(pictures)
    }
}

/// As [`super::download`]. We run no ControlNet, but a node may want one before it joins.
pub fn download_images(
    model: &ImageModelName,
    options: &HubOptions,
    cancelled: &dyn Fn() -> bool,
) -> Result<(), TaskError> {
    let (model, options) = (model.clone(), options.clone());
    let fetch = move || {
        let variant = model.variant.as_deref();
        let part = match model.kind.as_str() {
            "base" => Part::Pipeline { variant },
            "controlnet" => Part::Network { variant },
            "lora" => Part::Lora { file: None },
            _ => return Err(TaskError::execution("the model's type is not known")),
        };
        hub::download_part(&model.id, part, &options).map_err(TaskError::execution)
    };
    unless(cancelled, fetch)?.map(drop)
}
