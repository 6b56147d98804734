//! Copies a slice of a matrix out of a weight file, on several threads.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rayon::ThreadPool;
use rayon::prelude::*;

use crate::sys::os;

/// How much a thread copies at once.
const PIECE_BYTES: usize = 1 << 20;

/// Some columns of a matrix in a file. Sizes are in bytes.
pub struct FileSlice {
    pub file: File,
    pub offset: u64,
    pub row_bytes: usize,
    pub columns: Range<usize>,
    /// The size of an element, if only every other one is wanted: the first, the third and so on.
    pub alternates: Option<usize>,
}

impl FileSlice {
    /// Fills `target` with rows from `first_row` on.
    pub fn copy(
        &self,
        first_row: usize,
        target: &mut [u8],
        readers: &ThreadPool,
    ) -> io::Result<()> {
        let width = self.width();
        let rows_each = PIECE_BYTES.div_ceil(width);
        let pieces = target.par_chunks_mut(rows_each * width).enumerate();
        readers.install(|| {
            pieces
                .try_for_each(|(index, piece)| self.copy_rows(first_row + index * rows_each, piece))
        })
    }

    /// How much of a row is copied.
    fn width(&self) -> usize {
        let all = self.columns.len();
        self.alternates.map_or(all, |element| all.div_ceil(2 * element) * element)
    }

    fn copy_rows(&self, first_row: usize, target: &mut [u8]) -> io::Result<()> {
        let width = self.width();
        let start = self.offset + (first_row * self.row_bytes) as u64;
        let end = start + ((target.len() / width - 1) * self.row_bytes + self.columns.end) as u64;
        // Reading saves mapping every page, which is slow where the page cache has small ones.
        if width == self.row_bytes {
            return self.file.read_exact_at(target, start).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => os::file_has_shrunk(),
                _ => error,
            });
        }
        let mapped = os::map_range(&self.file, start..end)?;
        for (to, from) in target.chunks_mut(width).zip(mapped.chunks(self.row_bytes)) {
            let from = &from[self.columns.clone()];
            match self.alternates {
                None => to.copy_from_slice(from),
                Some(2) => copy_every_other::<2>(from, to),
                Some(_) => copy_every_other::<4>(from, to),
            }
        }
        Ok(())
    }
}

fn copy_every_other<const BYTES: usize>(from: &[u8], to: &mut [u8]) {
    let wanted = from.as_chunks::<BYTES>().0.iter().step_by(2);
    to.as_chunks_mut().0.iter_mut().zip(wanted).for_each(|(to, from)| *to = *from);
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const ROW_BYTES: usize = 3001;

    fn source(bytes: &[u8], columns: Range<usize>) -> FileSlice {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[b"odd", bytes].concat()).unwrap();
        FileSlice { file, offset: 3, row_bytes: ROW_BYTES, columns, alternates: None }
    }

    fn pool(threads: usize) -> ThreadPool {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap()
    }

    #[test]
    fn any_number_of_readers_copies_the_same_block() {
        let bytes: Vec<u8> = (0..ROW_BYTES * 3000).map(|index| (index % 241) as u8).collect();
        for columns in [0..ROW_BYTES, 7..2900] {
            let rows = bytes.chunks(ROW_BYTES).skip(11);
            let expected: Vec<u8> = rows.flat_map(|row| row[columns.clone()].to_vec()).collect();
            for readers in [1, 3] {
                let mut block = vec![0; expected.len()];
                source(&bytes, columns.clone()).copy(11, &mut block, &pool(readers)).unwrap();
                assert!(block == expected);
            }
        }
    }

    #[test]
    fn every_other_element_is_copied_up_to_the_files_end() {
        let bytes: Vec<u8> = (0..ROW_BYTES + 14).map(|index| (index % 251) as u8).collect();
        for (element, firsts) in [(2, &[4, 8, 12][..]), (4, &[2, 10])] {
            let slice = FileSlice { alternates: Some(element), ..source(&bytes, firsts[0]..14) };
            let starts = [0, ROW_BYTES].map(|row| firsts.iter().map(move |first| row + first));
            let expected = starts.into_iter().flatten().flat_map(|at| &bytes[at..at + element]);
            let expected = Vec::from_iter(expected.copied());
            let mut block = vec![0; expected.len()];
            slice.copy(0, &mut block, &pool(1)).unwrap();
            assert_eq!(block, expected);
        }
    }

    #[test]
    fn a_file_that_shrank_is_an_error() {
        for columns in [0..ROW_BYTES, 0..9] {
            let mut row = vec![0; columns.len()];
            let outcome = source(&[0; ROW_BYTES], columns).copy(1, &mut row, &pool(1));
            assert!(outcome.unwrap_err().to_string().contains("shorter"));
        }
    }
}
