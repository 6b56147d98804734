//! The files of an image pipeline, and of the parts that a task may put into one.

use std::env;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::cache::{Repo, files_in};
use super::client::Client;
use super::llm_files::CONFIG;
use super::pipeline_files::{MODEL_INDEX, Part, Source};
use super::settings::Settings;
use super::transfer::bring;
use super::{HubError, HubOptions, Need, integrity, validate};

/// Whether `model` is a diffusers pipeline. The hub is asked only if the cache cannot tell.
pub fn is_pipeline(model: &str, options: &HubOptions) -> Result<bool, HubError> {
    if Path::new(model).exists() || validate::check_repo_id(model).is_err() {
        return Ok(Path::new(model).join(MODEL_INDEX).exists());
    }
    let settings = settings(options)?;
    match Repo::new(&settings.cache, model).main() {
        Some(cached) if cached.has(MODEL_INDEX) || cached.has(CONFIG) => {
            Ok(cached.has(MODEL_INDEX))
        }
        _ if settings.offline => Ok(false),
        _ => Ok(Client::new(&settings, model)?.list("main")?.names.contains(MODEL_INDEX)),
    }
}

/// Whether any network in a pipeline's folder has weights of this variant.
pub fn has_variant(folder: &Path, variant: &str) -> bool {
    let source = Source { model: "", listing: &files_in(folder) };
    source.has_variant_of(Part::Pipeline { variant: Some(variant) })
}

/// The local folder of `model`, or its file if it is one, as a LoRA is. A cached model stays on its commit.
pub fn fetch_part(
    model: &str,
    part: Part,
    need: Need,
    options: &HubOptions,
) -> Result<PathBuf, HubError> {
    let (path, is_lora) = (Path::new(model), matches!(part, Part::Lora { .. }));
    match part {
        Part::Lora { file } if path.is_dir() => {
            let file = path.join(Source { model, listing: &files_in(path) }.lora(file)?);
            integrity::check_file(&file, options).map(|()| file)
        }
        Part::Pipeline { .. } if path.is_file() => Err(HubError::NotAFolder(model.into())),
        _ if path.exists() => {
            check_local(path, part, need, &Settings::for_paths(options)?).map(|()| path.into())
        }
        _ if is_address(model) && is_lora => saved_by_stock(model, &settings(options)?),
        _ if is_address(model) => Err(HubError::Address),
        _ => fetch_repo_part(model, part, need, &settings(options)?),
    }
}

/// A folder or a file that is named by its path may still lie in a cache.
fn check_local(path: &Path, part: Part, need: Need, settings: &Settings) -> Result<(), HubError> {
    if path.is_file() {
        let weights = (need == Need::Model).then(|| path.into());
        return integrity::check(
            [path.with_file_name(CONFIG)].into_iter().chain(weights),
            settings,
        );
    }
    let check =
        |names: Vec<String>| integrity::check(names.iter().map(|it| path.join(it)), settings);
    let listing = files_in(path);
    match (Source { model: "", listing: &listing }).gather(part, need, path, check) {
        Err(error @ (HubError::Damaged { .. } | HubError::Read { .. })) => Err(error),
        // The loader takes more names from a folder than are fetched from the hub.
        Err(HubError::NoSafetensors { .. }) => {
            check(listing.into_iter().filter(|name| name.contains(".safetensors")).collect())
        }
        _ => Ok(()),
    }
}

/// Brings the head of `main`, as a node's download task does. The cache stays on the earlier
/// commit until the new one is whole.
pub fn download_part(model: &str, part: Part, options: &HubOptions) -> Result<PathBuf, HubError> {
    let options = &options.rehashing();
    let settings = settings(options)?;
    if is_address(model) || settings.offline {
        return fetch_part(model, part, Need::Model, options);
    }
    validate::check_repo_id(model)?;
    download(model, "main", part, Need::Model, &settings)
}

fn settings(options: &HubOptions) -> Result<Settings, HubError> {
    Settings::new(options, |name| env::var_os(name))
}

pub(super) fn fetch_repo_part(
    model: &str,
    part: Part,
    need: Need,
    settings: &Settings,
) -> Result<PathBuf, HubError> {
    validate::check_repo_id(model)?;
    let repo = Repo::new(&settings.cache, model);
    let not_cached = |lack| repo.not_cached(lack);
    let Some(snapshot) = repo.main() else {
        return match settings.offline {
            true => Err(not_cached("every file is missing".into())),
            false => download(model, "main", part, need, settings),
        };
    };

    let saved = snapshot.saved_listing();
    let listing = saved.clone().unwrap_or_else(|| files_in(&snapshot.folder));
    let source = Source { model, listing: &listing };
    let look_up = |names: Vec<String>| match names.iter().find(|name| !snapshot.has(name)) {
        Some(name) => Err(not_cached(lack_of(name, &snapshot.folder))),
        None => integrity::check(names.iter().map(|name| snapshot.folder.join(name)), settings),
    };
    // Without the hub's list, plain weights may only be what happened to be fetched.
    let is_sure = saved.is_some() || need == Need::Config || source.has_variant_of(part);
    match source.gather(part, need, &snapshot.folder, look_up) {
        Ok(path) if is_sure || settings.offline => Ok(path),
        Err(HubError::NoSafetensors { found, .. }) if settings.offline && found.is_empty() => {
            Err(not_cached("a file of weights is missing".into()))
        }
        Err(error) if settings.offline || matches!(error, HubError::Damaged { .. }) => Err(error),
        cached => download(model, &snapshot.commit, part, need, settings).or_else(|error| {
            let Ok(path) = cached else { return Err(error) };
            tracing::warn!("using the cached {model} without its variant: {error}");
            Ok(path)
        }),
    }
}

/// `download --variant fp16` does not serve a later run in float32, which is easily overlooked.
fn lack_of(name: &str, snapshot: &Path) -> String {
    let in_half = name.strip_suffix(".safetensors").map(|stem| format!("{stem}.fp16.safetensors"));
    match in_half.is_some_and(|in_half| snapshot.join(in_half).is_file()) {
        true => format!("{name} is missing, and only its fp16 variant is there"),
        false => format!("{name} is missing"),
    }
}

fn download(
    model: &str,
    revision: &str,
    part: Part,
    need: Need,
    settings: &Settings,
) -> Result<PathBuf, HubError> {
    let (client, repo) = (Client::new(settings, model)?, Repo::new(&settings.cache, model));
    let mut listing = client.list(revision)?;
    listing.names.retain(|name| validate::is_file_name(name));
    let snapshot = repo.snapshot(&listing.commit);
    let source = Source { model, listing: &listing.names };
    let path =
        source.gather(part, need, &snapshot.folder, |names| bring(&client, &snapshot, names))?;
    snapshot.save_listing(&listing.files)?;
    snapshot.make_main()?;
    Ok(path)
}

fn is_address(model: &str) -> bool {
    model.starts_with("http://") || model.starts_with("https://")
}

/// The stock worker keeps what it fetches from an address in a folder beside the cache.
fn saved_by_stock(address: &str, settings: &Settings) -> Result<PathBuf, HubError> {
    let name = format!("{:x}/model.safetensors", Sha256::digest(address));
    let file = settings.cache.with_file_name("external").join(name);
    if file.is_file() { Ok(file) } else { Err(HubError::Address) }
}
