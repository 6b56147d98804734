//! A log file that is rotated as the stock worker's is.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

const MAX_BYTES: u64 = 50 << 20;
const BACKUPS: usize = 5;

pub struct LogFile {
    path: PathBuf,
    file: File,
    max_bytes: u64,
}

impl LogFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        path.parent().map(fs::create_dir_all).transpose()?;
        Ok(Self { path: path.into(), file: append_to(path)?, max_bytes: MAX_BYTES })
    }

    pub fn append(&mut self, line: &[u8]) -> io::Result<()> {
        let size = self.file.metadata()?.len();
        if size > 0 && size + line.len() as u64 > self.max_bytes {
            self.rotate()?;
        }
        self.file.write_all(line)
    }

    fn rotate(&mut self) -> io::Result<()> {
        let backup = |number: usize| self.path.with_added_extension(number.to_string());
        // Any of these may be missing.
        for number in (1..BACKUPS).rev() {
            let _ = fs::rename(backup(number), backup(number + 1));
        }
        let _ = fs::rename(&self.path, backup(1));
        self.file = append_to(&self.path)?;
        Ok(())
    }
}

fn append_to(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_lines_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let mut log =
            LogFile { max_bytes: 6, ..LogFile::open(&folder.path().join("w.log")).unwrap() };
        (10..25).for_each(|number| log.append(format!("{number}\n").as_bytes()).unwrap());
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!(["w.log", "w.log.1", "w.log.5"].map(read), ["24\n", "22\n23\n", "14\n15\n"]);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1 + BACKUPS);
    }
}
