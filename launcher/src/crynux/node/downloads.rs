//! Download tasks. One that is cancelled goes on in the background, since the node will ask again.

use super::route::Parity;
use crate::crynux::task::TaskError;
use crate::crynux::wire::{ImageModelName, ModelFile, Reply, TaskFrame, TaskKind};
use crate::models::hub::{self, DiffusionAsset, HubOptions};
use crate::util::cancel::spawn_unless;

pub fn parity(task: &TaskFrame) -> Parity {
    match task.kind {
        TaskKind::LlmDownload(_) | TaskKind::LlmFilesDownload(_) => Parity::Download,
        // We fetch only what we read, and the stock worker may need more.
        TaskKind::ImageDownload(_) => Parity::Unverified("it downloads an image model".into()),
        _ => {
            Parity::Failing(TaskError::execution("only the stock worker takes tasks of this type"))
        }
    }
}

pub fn run(
    task: &TaskFrame,
    options: &HubOptions,
    cancelled: &dyn Fn() -> bool,
) -> Result<Reply, TaskError> {
    let (kind, options) = (task.kind.clone(), options.clone());
    let files = spawn_unless(cancelled, move || match kind {
        TaskKind::LlmDownload(model) => llm(&ModelFile::llm(&model, ""), &options).map(|_| vec![]),
        TaskKind::LlmFilesDownload(files) => files.iter().map(|file| llm(file, &options)).collect(),
        TaskKind::ImageDownload(model) => image_model(&model, &options).map(|()| vec![]),
        _ => unreachable!("no other download is routed here"),
    })??;
    Ok(Reply::of_download(task, &files))
}

/// Returns the entry with an empty revision filled in.
fn llm(file: &ModelFile, options: &HubOptions) -> Result<ModelFile, TaskError> {
    let revision = Some(file.revision.clone()).filter(|revision| !revision.is_empty());
    let options = HubOptions { revision, ..options.clone() };
    let download =
        hub::download_top_level(&file.repository, &options).map_err(TaskError::execution)?;
    Ok(ModelFile::llm(&file.repository, &options.revision.unwrap_or(download.commit)))
}

/// We run no ControlNet, but a node may want one before it joins.
fn image_model(model: &ImageModelName, options: &HubOptions) -> Result<(), TaskError> {
    let variant = model.variant.as_deref().filter(|variant| !variant.is_empty());
    let part = match model.kind.as_str() {
        "base" => DiffusionAsset::Pipeline { variant },
        "controlnet" => DiffusionAsset::Network { variant },
        "lora" => DiffusionAsset::Lora { file: None },
        _ => return Err(TaskError::execution("the model's type is not known")),
    };
    hub::download_asset(&model.id, part, options).map(drop).map_err(TaskError::execution)
}
