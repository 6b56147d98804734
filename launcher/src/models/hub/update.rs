//! Moves a cached branch or tag to the commit that the hub now has for it.

use std::path::{Path, PathBuf};

use super::cache::{FileNames, Repo, Snapshot, files_in};
use super::client::Client;
use super::llm_files::CONFIG;
use super::pipeline::fetch_repo_asset;
use super::pipeline_files::{DiffusionAsset, MODEL_INDEX};
use super::revision::Revision;
use super::settings::HubSettings;
use super::transfer::ensure_cached;
use super::{Download, FetchScope, HubError, HubOptions, gguf, validate};

#[derive(Debug, PartialEq, Eq)]
pub struct Update {
    /// The branch's commit before the update, if it was cached.
    pub previous: Option<String>,
    pub current: Download,
}

/// Updates `options.revision`, or else `main`. `fetch` downloads the model with the options that
/// it is given, which name the new commit. The branch moves only after that has succeeded.
pub fn update<E: From<HubError>>(
    model: &str,
    options: &HubOptions,
    fetch: impl FnOnce(&HubOptions) -> Result<PathBuf, E>,
) -> Result<Update, E> {
    if Path::new(model).exists() {
        return Err(HubError::HasNoRevisions { option: "--update", path: model.into() }.into());
    }
    let fetch_commit = |settings: &HubSettings| {
        let (revision, branch) = (settings.revision.clone(), settings.branch.clone());
        fetch(&HubOptions { revision, branch, ..options.clone() })
    };
    update_with(model, &HubSettings::from_env(options)?, fetch_commit)
}

pub(super) fn update_with<E: From<HubError>>(
    model: &str,
    settings: &HubSettings,
    fetch: impl FnOnce(&HubSettings) -> Result<PathBuf, E>,
) -> Result<Update, E> {
    let tagged = gguf::split_tag(model);
    let model = tagged.map_or(model, |(id, _)| id);
    validate::check_repo_id(model)?;
    let revision = settings.revision()?;
    if matches!(revision, Revision::Commit(_)) {
        Err(HubError::Setting("a commit never changes; --update needs a branch or a tag"))?;
    }
    settings.require_online()?;
    let (client, repo) = (Client::new(settings, model)?, Repo::new(&settings.cache, model));
    let listing = client.list_repo(&revision)?;
    let (previous, snapshot) = (repo.find(&revision), repo.snapshot(&listing.commit));
    let mut by_commit = settings.clone();
    by_commit.branch = by_commit.revision.replace(listing.commit.clone());

    // Another variant of the weights, or what another tool downloaded, must not go missing.
    let had = previous.as_ref().map(|it| files_in(&it.folder)).unwrap_or_default();
    let kept = &had & &listing.names;
    let mut folder = snapshot.folder.clone();
    match previous.as_ref().and_then(|previous| pipeline_part(previous, &had)) {
        _ if tagged.is_some() => folder = fetch(&by_commit)?,
        None => drop(fetch(&by_commit)?),
        Some(part) => {
            snapshot.save_listing(&listing.files)?;
            if !has_weights(&kept) {
                fetch_repo_asset(model, part, FetchScope::Model, &by_commit)?;
            }
        }
    }
    ensure_cached(&client, &snapshot, kept)?;
    snapshot.set_ref(&revision)?;
    Ok(Update {
        previous: previous.map(|previous| previous.commit),
        current: Download { folder, commit: snapshot.commit },
    })
}

/// What a snapshot with these files holds, if it is a UNet, VAE or LoRA, and so no whole model.
fn pipeline_part(snapshot: &Snapshot, names: &FileNames) -> Option<DiffusionAsset<'static>> {
    if names.contains(MODEL_INDEX) {
        None
    } else if names.contains(CONFIG) {
        let is_of_diffusers = snapshot.json(CONFIG).ok()?["_class_name"].is_string();
        is_of_diffusers.then_some(DiffusionAsset::Network { variant: None })
    } else {
        has_weights(names).then_some(DiffusionAsset::Lora { file: None })
    }
}

fn has_weights(names: &FileNames) -> bool {
    names.iter().any(|name| name.ends_with(".safetensors"))
}
