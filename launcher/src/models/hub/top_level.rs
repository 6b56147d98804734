//! Downloads a repository's top-level files, so that transformers can load the model too.

use std::path::PathBuf;

use super::cache::{FileNames, Repo};
use super::client::Client;
use super::settings::HubSettings;
use super::transfer::ensure_cached;
use super::{HubError, HubOptions, llm_files, validate};

/// In order of preference. A file is of a format if its name contains that text anywhere.
const WEIGHT_FORMATS: [&str; 6] = [".safetensors", ".bin", ".msgpack", ".h5", ".tflite", ".ot"];

/// A complete snapshot.
#[derive(Debug, PartialEq, Eq)]
pub struct Download {
    pub folder: PathBuf,
    pub commit: String,
}

/// Downloads `options.revision`, or else the head of `main`, whether or not we can run the model.
/// The files are the ones that the stock worker selects.
///
/// A branch stays on its earlier commit until the new one is complete, and a download by commit
/// moves no branch. Files that are there already are hashed again.
pub fn download_top_level(model: &str, options: &HubOptions) -> Result<Download, HubError> {
    download_top_level_with(model, &HubSettings::from_env(&options.rehashing())?)
}

pub(super) fn download_top_level_with(
    model: &str,
    settings: &HubSettings,
) -> Result<Download, HubError> {
    validate::check_repo_id(model)?;
    settings.require_online()?;
    let (client, revision) = (Client::new(settings, model)?, settings.revision()?);
    let listing = client.list_repo(&revision)?;
    let files = select_files(&listing.names);
    if !files.iter().all(|name| validate::is_file_name(name)) {
        return Err(HubError::BadResponse {
            what: model.into(),
            problem: "contains an unsafe path",
        });
    }

    let repo = Repo::new(&settings.cache, model);
    let snapshot = repo.snapshot(&listing.commit);
    ensure_cached(&client, &snapshot, files)?;
    for name in llm_files::OPTIONAL.into_iter().filter(|name| !listing.names.contains(*name)) {
        snapshot.mark_no_exist(name);
    }
    snapshot.save_listing(&listing.files)?;
    snapshot.set_ref(&revision)?;
    Ok(Download { folder: snapshot.folder, commit: snapshot.commit })
}

/// The top-level files, less the weight formats below the best one that any folder has.
fn select_files(listing: &FileNames) -> Vec<String> {
    let is_present = |format: &&str| listing.iter().any(|name| name.contains(format));
    let best = WEIGHT_FORMATS.iter().position(is_present);
    let worse = best.map_or(&[][..], |best| &WEIGHT_FORMATS[best + 1..]);
    let is_wanted =
        |name: &&String| !name.contains('/') && !worse.iter().any(|format| name.contains(format));
    listing.iter().filter(is_wanted).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_format_in_any_folder_rules_out_the_worse_ones() {
        let chosen = |names: &str| select_files(&names.split(' ').map(String::from).collect());
        assert_eq!(
            chosen("a.bin a.bin.index.json a.h5 b.md"),
            ["a.bin", "a.bin.index.json", "b.md"]
        );
        assert_eq!(chosen("a.bin font.otf b.md old/a.safetensors"), ["b.md"]);
        assert_eq!(chosen("a.gguf onnx/a.onnx"), ["a.gguf"]);
    }
}
