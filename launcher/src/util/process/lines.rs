//! Splits a child's output into lines.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use crate::util::os;

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 1 << 20;
/// How long the start of a line waits for its end. A progress bar's never comes.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Passes on every byte of `pipe`, in pieces that end at `\n`, at a lone `\r`, or where waiting
/// for either has not helped. Once `ended` is readable it takes only what the pipe holds by then,
/// since a descendant that has left the process group may keep it open for ever.
pub fn read_lines(mut pipe: impl Read + AsFd, ended: BorrowedFd<'_>, on_line: impl FnMut(&[u8])) {
    let mut lines = LineBuffer { pending: Vec::new(), pending_since: None, on_line };
    let mut buffer = vec![0; 64 << 10];
    loop {
        let timeout =
            lines.pending_since.map(|since| FLUSH_TIMEOUT.saturating_sub(since.elapsed()));
        match os::await_readable([pipe.as_fd(), ended], timeout) {
            Ok([_, true]) => {
                let (size, mut rest) = (os::unread_bytes(pipe.as_fd()), Vec::new());
                let _ = pipe.take(size).read_to_end(&mut rest);
                lines.push(&rest);
                break;
            }
            Ok([true, false]) => match pipe.read(&mut buffer) {
                Ok(0) | Err(_) => break,
                Ok(size) => lines.push(&buffer[..size]),
            },
            Ok([false, false]) => lines.flush(),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(_) => break,
        }
    }
    lines.flush();
}

struct LineBuffer<F> {
    pending: Vec<u8>,
    pending_since: Option<Instant>,
    on_line: F,
}

impl<F: FnMut(&[u8])> LineBuffer<F> {
    fn push(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            if self.pending.ends_with(b"\r") && piece != b"\n" {
                self.flush();
            }
            self.pending.extend_from_slice(piece);
            if piece.ends_with(b"\n") || self.pending.len() >= MAX_LINE_BYTES {
                self.flush();
            }
        }
        if !self.pending.is_empty() {
            self.pending_since.get_or_insert_with(Instant::now);
        }
    }

    fn flush(&mut self) {
        if !self.pending.is_empty() {
            (self.on_line)(&self.pending);
        }
        self.pending.clear();
        self.pending_since = None;
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn lines_do_not_depend_on_how_they_were_read() {
        let text = b"one\r\n\r10%\r20%\n\n\xff\0end";
        let expected: [&[u8]; 6] = [b"one\r\n", b"\r", b"10%\r", b"20%\n", b"\n", b"\xff\0end"];
        for size in 1..=text.len() {
            let mut seen = Vec::new();
            let on_line = |line: &[u8]| seen.push(line.to_vec());
            let mut lines = LineBuffer { pending: Vec::new(), pending_since: None, on_line };
            text.chunks(size).for_each(|chunk| lines.push(chunk));
            lines.flush();
            assert_eq!(seen, expected, "in reads of {size}");
        }
    }

    #[test]
    fn a_pipe_that_stays_open_is_emptied_and_left() {
        let ((pipe, mut writer), (ended, _)) = (io::pipe().unwrap(), io::pipe().unwrap());
        writer.write_all(b"last\nwords").unwrap();
        let mut seen = Vec::new();
        read_lines(pipe, ended.as_fd(), |line| {
            seen.push(String::from_utf8_lossy(line).into_owned())
        });
        assert_eq!(seen, ["last\n", "words"]);
    }
}
