//! A language model's download as the stock worker does it, so that either side can run it.

use std::env;
use std::path::PathBuf;

use super::cache::{Names, Repo};
use super::client::Client;
use super::settings::Settings;
use super::transfer::bring;
use super::{HubError, HubOptions, llm_files, validate};

/// Best first. A name is of a format if it has that text anywhere.
const WEIGHT_FORMATS: [&str; 6] = [".safetensors", ".bin", ".msgpack", ".h5", ".tflite", ".ot"];

/// Brings the head of `main` into the cache, whether or not we can run it, and returns its folder.
///
/// The cache stays on the model's earlier commit until the new one is whole. Files that are there
/// already are hashed again.
pub fn download_as_stock(model: &str, options: &HubOptions) -> Result<PathBuf, HubError> {
    download_repo(model, &Settings::new(&options.rehashing(), |name| env::var_os(name))?)
}

pub(super) fn download_repo(model: &str, settings: &Settings) -> Result<PathBuf, HubError> {
    validate::check_repo_id(model)?;
    if settings.offline {
        return Err(HubError::Setting(
            "nothing is downloaded while offline; drop --offline and HF_HUB_OFFLINE",
        ));
    }
    let client = Client::new(settings, model)?;
    let listing = client.list("main")?;
    let files = stock_files(&listing.names);
    if !files.iter().all(|name| validate::is_file_name(name)) {
        return Err(HubError::BadAnswer { what: model.into(), problem: "names an unsafe path" });
    }

    let repo = Repo::new(&settings.cache, model);
    let snapshot = repo.snapshot(&listing.commit);
    bring(&client, &snapshot, files)?;
    for name in llm_files::OPTIONAL.into_iter().filter(|name| !listing.names.contains(*name)) {
        snapshot.mark_absent(name);
    }
    snapshot.save_listing(&listing.files)?;
    snapshot.make_main()?;
    Ok(snapshot.folder)
}

/// The top-level files, less the weight formats below the best one that any folder has.
fn stock_files(listing: &Names) -> Vec<String> {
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
        let chosen = |names: &str| stock_files(&names.split(' ').map(String::from).collect());
        assert_eq!(
            chosen("a.bin a.bin.index.json a.h5 b.md"),
            ["a.bin", "a.bin.index.json", "b.md"]
        );
        assert_eq!(chosen("a.bin font.otf b.md old/a.safetensors"), ["b.md"]);
        assert_eq!(chosen("a.gguf onnx/a.onnx"), ["a.gguf"]);
    }
}
