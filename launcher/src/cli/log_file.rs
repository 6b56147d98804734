//! A log file that is rotated as the stock worker's is.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rolling_file::{BasicRollingFileAppender, RollingConditionBasic};

/// A node's workers share one log, so the file is opened and measured again for each line.
pub struct LogFile {
    path: PathBuf,
    max_bytes: u64,
    backups: usize,
}

impl LogFile {
    pub fn open(path: &Path, max_bytes: u64, backups: usize) -> io::Result<Self> {
        path.parent().map(fs::create_dir_all).transpose()?;
        let log = Self { path: path.into(), max_bytes, backups };
        log.appender()?;
        Ok(log)
    }

    pub fn append(&mut self, line: &[u8]) -> io::Result<()> {
        let mut file = self.appender()?;
        let size = fs::metadata(&self.path).map_or(0, |file| file.len());
        if size > 0 && size + line.len() as u64 > self.max_bytes {
            // A log that cannot be rotated grows, rather than losing the line.
            let _ = file.rollover();
        }
        file.write_all(line)?;
        file.flush()
    }

    /// It gets no size condition: a rollover of its own reports a failure with `eprintln!`, which
    /// panics on a closed stderr.
    fn appender(&self) -> io::Result<BasicRollingFileAppender> {
        BasicRollingFileAppender::new(&self.path, RollingConditionBasic::new(), self.backups)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_lines_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = LogFile::open(&folder.path().join("w.log"), 6, 5).unwrap();
        (10..25).for_each(|number| log.append(format!("{number}\n").as_bytes()).unwrap());
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!(["w.log", "w.log.1", "w.log.5"].map(read), ["24\n", "22\n23\n", "14\n15\n"]);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1 + 5);
    }

    #[test]
    fn two_writers_share_the_log_and_survive_a_deleted_backup() {
        let folder = tempfile::tempdir().unwrap();
        let open = || LogFile::open(&folder.path().join("w.log"), 6, 5).unwrap();
        let mut logs = [open(), open()];
        for number in 10..19 {
            logs[number % 2].append(format!("{number}\n").as_bytes()).unwrap();
            if number == 14 {
                fs::remove_file(folder.path().join("w.log.1")).unwrap();
            }
        }
        let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!(["w.log", "w.log.1", "w.log.2"].map(read), ["18\n", "16\n17\n", "14\n15\n"]);
    }

    #[test]
    fn an_unusable_path_is_an_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert!(LogFile::open(&file.path().join("logs/w.log"), 6, 5).is_err());
        assert!(LogFile::open(tempfile::tempdir().unwrap().path(), 6, 5).is_err());
    }
}
