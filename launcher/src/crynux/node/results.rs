//! A task's output folder, of which the node hashes every file that looks like a result.

use std::fs;
use std::io;
use std::path::Path;

use crate::crynux::task::TaskError;
use crate::crynux::task::image_task::image_path;
use crate::imagegen::GeneratedImages;
use crate::util::atomic_file::write_atomically;

/// Leaves `0.json` as the folder's only result.
pub fn write(folder: &Path, json: &str) -> Result<(), TaskError> {
    clear(folder)?;
    let path = folder.join("0.json");
    write_atomically(&path, json.as_bytes()).map_err(|error| {
        TaskError::execution(format_args!("cannot write {}: {error}", path.display()))
    })
}

/// Leaves `0.png` and so on as the folder's only results.
pub fn write_images(folder: &Path, generated: &GeneratedImages) -> Result<(), TaskError> {
    clear(folder)?;
    generated.write(|index| image_path(folder, index)).map(drop).map_err(|error| {
        TaskError::execution(format_args!("cannot write in {}: {error}", folder.display()))
    })
}

/// Removes what an earlier attempt has left.
pub fn clear(folder: &Path) -> Result<(), TaskError> {
    let remove_all = || {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if is_hashed(&entry.file_name().to_string_lossy()) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    };
    remove_all().map_err(|error: io::Error| {
        TaskError::execution(format_args!("cannot use the folder {}: {error}", folder.display()))
    })
}

/// The node looks only at how a name begins, so `0.json.tmp` counts.
fn is_hashed(name: &str) -> bool {
    let rest = name.trim_start_matches(|letter: char| letter.is_ascii_digit());
    rest.len() < name.len() && (rest.starts_with(".json") || rest.starts_with(".png"))
}
