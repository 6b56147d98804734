//! Resolves an image pipeline, UNet, VAE or LoRA to local files, and downloads the missing ones.

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::cache::{Repo, files_in};
use super::client::Client;
use super::llm_files::CONFIG;
use super::pipeline_files::{DiffusionAsset, MODEL_INDEX, RepoFiles};
use super::revision::Revision;
use super::settings::HubSettings;
use super::transfer::ensure_cached;
use super::{FetchScope, HubError, HubOptions, integrity, validate};
use crate::models::gguf::file_names::is_gguf;

/// Whether `model` is a diffusers pipeline. The hub is asked only if the cache cannot tell.
pub fn is_pipeline(model: &str, options: &HubOptions) -> Result<bool, HubError> {
    if Path::new(model).exists() || is_gguf(model) || validate::check_repo_id(model).is_err() {
        return Ok(Path::new(model).join(MODEL_INDEX).exists());
    }
    let settings = HubSettings::from_env(options)?;
    let revision = settings.revision()?;
    match Repo::new(&settings.cache, model).find(&revision) {
        Some(cached) if cached.has(MODEL_INDEX) || cached.has(CONFIG) => {
            Ok(cached.has(MODEL_INDEX))
        }
        _ if settings.offline => Ok(false),
        _ => Ok(Client::new(&settings, model)?.list_repo(&revision)?.names.contains(MODEL_INDEX)),
    }
}

/// Whether any network in a pipeline's folder has weights of this variant.
pub fn has_variant(folder: &Path, variant: &str) -> bool {
    let files = RepoFiles { model: "", listing: &files_in(folder) };
    files.has_variant_of(DiffusionAsset::Pipeline { variant: Some(variant) })
}

/// The local folder of `model`, or its file for a single file such as a LoRA. A cached model stays
/// on its commit.
pub fn fetch_asset(
    model: &str,
    asset: DiffusionAsset,
    scope: FetchScope,
    options: &HubOptions,
) -> Result<PathBuf, HubError> {
    let (path, is_lora) = (Path::new(model), matches!(asset, DiffusionAsset::Lora { .. }));
    match asset {
        DiffusionAsset::Lora { file } if path.is_dir() => {
            let file = path.join(RepoFiles { model, listing: &files_in(path) }.lora(file)?);
            integrity::check_file(&file, options).map(|()| file)
        }
        DiffusionAsset::Pipeline { .. } if path.is_file() => {
            Err(HubError::NotAFolder(model.into()))
        }
        _ if path.exists() => {
            check_local(path, asset, scope, &HubSettings::for_paths(options)?).map(|()| path.into())
        }
        _ if is_url(model) && is_lora => {
            find_stock_download(model, &HubSettings::from_env(options)?)
        }
        _ if is_url(model) => Err(HubError::UrlUnsupported),
        _ => fetch_repo_asset(model, asset, scope, &HubSettings::from_env(options)?),
    }
}

/// A folder or a file that is named by its path may still lie in a cache.
fn check_local(
    path: &Path,
    asset: DiffusionAsset,
    scope: FetchScope,
    settings: &HubSettings,
) -> Result<(), HubError> {
    if path.is_file() {
        let weights = (scope == FetchScope::Model).then(|| path.into());
        return integrity::check(
            [path.with_file_name(CONFIG)].into_iter().chain(weights),
            settings,
        );
    }
    let check =
        |names: Vec<String>| integrity::check(names.iter().map(|it| path.join(it)), settings);
    let listing = files_in(path);
    match (RepoFiles { model: "", listing: &listing }).resolve(asset, scope, path, check) {
        Err(error @ (HubError::Damaged { .. } | HubError::Read { .. })) => Err(error),
        // The loader accepts more file names in a folder than we fetch from the hub.
        Err(HubError::NoSafetensors { .. }) => {
            check(listing.into_iter().filter(|name| name.contains(".safetensors")).collect())
        }
        _ => Ok(()),
    }
}

/// Downloads `options.revision`, or else the head of `main`, as a node's download task does. A
/// branch stays on its earlier commit until the new one is complete.
pub fn download_asset(
    model: &str,
    asset: DiffusionAsset,
    options: &HubOptions,
) -> Result<PathBuf, HubError> {
    let options = &options.rehashing();
    let settings = HubSettings::from_env(options)?;
    if is_url(model) || settings.offline {
        return fetch_asset(model, asset, FetchScope::Model, options);
    }
    validate::check_repo_id(model)?;
    download(model, &settings.revision()?, None, asset, FetchScope::Model, &settings)
}

pub(super) fn fetch_repo_asset(
    model: &str,
    asset: DiffusionAsset,
    scope: FetchScope,
    settings: &HubSettings,
) -> Result<PathBuf, HubError> {
    validate::check_repo_id(model)?;
    let (repo, revision) = (Repo::new(&settings.cache, model), settings.revision()?);
    let download = |pinned| download(model, &revision, pinned, asset, scope, settings);
    let not_cached = |detail| repo.not_cached(detail);
    let Some(snapshot) = repo.find(&revision) else {
        return match settings.offline {
            true => Err(repo.revision_not_cached(&revision)),
            false => download(None),
        };
    };

    let saved = snapshot.saved_listing();
    let listing = saved.clone().unwrap_or_else(|| files_in(&snapshot.folder));
    let files = RepoFiles { model, listing: &listing };
    let look_up = |names: Vec<String>| match names.iter().find(|name| !snapshot.has(name)) {
        Some(name) => Err(not_cached(describe_missing(name, &snapshot.folder))),
        None => integrity::check(names.iter().map(|name| snapshot.folder.join(name)), settings),
    };
    // Without the saved listing, the hub may have the variant although only the default weights are
    // cached.
    let is_right_variant =
        saved.is_some() || scope == FetchScope::Config || files.has_variant_of(asset);
    match files.resolve(asset, scope, &snapshot.folder, look_up) {
        Ok(path) if is_right_variant || settings.offline => Ok(path),
        Err(HubError::NoSafetensors { found, .. }) if settings.offline && found.is_empty() => {
            Err(not_cached("a weight file is missing".into()))
        }
        Err(error) if settings.offline || matches!(error, HubError::Damaged { .. }) => Err(error),
        cached => download(Some(&snapshot.commit)).or_else(|error| {
            let Ok(path) = cached else { return Err(error) };
            tracing::warn!("using the cached {model} without its variant: {error}");
            Ok(path)
        }),
    }
}

/// `download --variant fp16` does not serve a later run in float32, which is easily overlooked.
fn describe_missing(name: &str, snapshot: &Path) -> String {
    let in_half = name.strip_suffix(".safetensors").map(|stem| format!("{stem}.fp16.safetensors"));
    match in_half.is_some_and(|in_half| snapshot.join(in_half).is_file()) {
        true => format!("{name} is missing, and only its fp16 variant is there"),
        false => format!("{name} is missing"),
    }
}

/// Downloads what the `pinned` commit lacks, or else the hub's current commit of `revision`.
fn download(
    model: &str,
    revision: &Revision,
    pinned: Option<&str>,
    asset: DiffusionAsset,
    scope: FetchScope,
    settings: &HubSettings,
) -> Result<PathBuf, HubError> {
    let (client, repo) = (Client::new(settings, model)?, Repo::new(&settings.cache, model));
    let mut listing = match pinned {
        None => client.list_repo(revision)?,
        Some(commit) => client.list_cached(commit, revision)?,
    };
    listing.names.retain(|name| validate::is_file_name(name));
    let snapshot = repo.snapshot(&listing.commit);
    let files = RepoFiles { model, listing: &listing.names };
    let path = files.resolve(asset, scope, &snapshot.folder, |names| {
        ensure_cached(&client, &snapshot, names)
    })?;
    snapshot.save_listing(&listing.files)?;
    if pinned.is_none() {
        snapshot.set_ref(revision)?;
    }
    Ok(path)
}

fn is_url(model: &str) -> bool {
    model.starts_with("http://") || model.starts_with("https://")
}

/// The stock worker keeps what it downloads from a URL in a folder beside the cache.
fn find_stock_download(url: &str, settings: &HubSettings) -> Result<PathBuf, HubError> {
    let name = format!("{:x}/model.safetensors", Sha256::digest(url));
    let file = settings.cache.with_file_name("external").join(name);
    if file.is_file() { Ok(file) } else { Err(HubError::UrlUnsupported) }
}
