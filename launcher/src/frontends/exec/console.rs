//! Merges the ranks' output into one stream, in which each line names its rank.

use std::io::{self, Write};

pub struct Console<W> {
    stream: W,
    partial: Option<PartialLine>,
}

/// A line that has had no `\n` yet.
#[derive(Clone, Copy)]
struct PartialLine {
    rank: usize,
    /// After `\r`, what follows overwrites the prefix.
    ends_in_cr: bool,
}

impl<W: Write> Console<W> {
    pub fn new(stream: W) -> Self {
        Self { stream, partial: None }
    }

    /// Writes a line, or part of one. Two ranks never share a line.
    pub fn write(&mut self, rank: usize, piece: &[u8]) -> io::Result<()> {
        let prefix = match self.partial {
            None => format!("[rank {rank}] "),
            Some(line) if line.rank != rank => format!("\n[rank {rank}] "),
            Some(line) if line.ends_in_cr && piece != b"\n" => format!("[rank {rank}] "),
            Some(_) => String::new(),
        };
        let ends_in_cr = piece.ends_with(b"\r");
        self.partial = (!piece.ends_with(b"\n")).then_some(PartialLine { rank, ends_in_cr });
        self.stream.write_all(&[prefix.as_bytes(), piece].concat())?;
        self.stream.flush()
    }

    /// Ends the line that a rank has left unfinished.
    pub fn finish(&mut self, rank: usize) -> io::Result<()> {
        match self.partial {
            Some(line) if line.rank == rank => self.write(rank, b"\n"),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(pieces: &[(usize, &str)]) -> String {
        let mut console = Console::new(Vec::new());
        pieces.iter().for_each(|(rank, piece)| console.write(*rank, piece.as_bytes()).unwrap());
        (0..2).for_each(|rank| console.finish(rank).unwrap());
        String::from_utf8(console.stream).unwrap()
    }

    #[test]
    fn a_slow_line_is_broken_only_by_another_rank() {
        assert_eq!(merged(&[(0, "a"), (0, "b\n"), (1, "c")]), "[rank 0] ab\n[rank 1] c\n");
        assert_eq!(
            merged(&[(0, "a"), (1, "c\n"), (0, "b\n")]),
            "[rank 0] a\n[rank 1] c\n[rank 0] b\n"
        );
    }

    #[test]
    fn a_progress_bar_keeps_its_prefix() {
        assert_eq!(merged(&[(1, "1%\r"), (1, "2%\r"), (1, "\n")]), "[rank 1] 1%\r[rank 1] 2%\r\n");
    }
}
