//! Lets the ranks of one machine tell each other what they need to set up a transport, and agree on
//! whether that worked.

use crynux_protocol::failure::FailureKind;

use super::mailboxes::Mailboxes;
use crate::error::{Error, Result};

/// A record is its kind, its length and its bytes. A longer error is cut.
const RECORD_BYTES: usize = 2 + u8::MAX as usize;
const VALUE: u8 = 0;
const WRONG_VALUES: u8 = 1;
const OTHER_ERROR: u8 = 2;
const LABEL: u64 = u64::MAX;

/// Without mailboxes the rank hears only itself.
pub struct Bootstrap(pub Option<Mailboxes>);

impl Bootstrap {
    /// Every rank's bytes, or on all of them the error of the first rank that has one.
    pub fn share(&self, own: Result<&[u8]>) -> Result<Vec<Vec<u8>>> {
        let Some(mailboxes) = &self.0 else { return Ok(vec![own?.to_vec()]) };
        let bytes = match &own {
            Ok(bytes) => bytes,
            Err(error) => error.0.message.as_bytes(),
        };
        let length = bytes.len().min(u8::MAX.into());
        let kind = match &own {
            Ok(_) => VALUE,
            Err(error) if error.0.kind == FailureKind::Corruption => WRONG_VALUES,
            Err(_) => OTHER_ERROR,
        };
        let mut record = [&[kind, length as u8], &bytes[..length]].concat();
        record.resize(RECORD_BYTES, 0);
        let mut records = vec![0; mailboxes.world_size * RECORD_BYTES];
        mailboxes.gather(LABEL, &record, &mut records)?;
        let read = |(rank, record): (usize, &[u8])| {
            let bytes = &record[2..][..record[1].into()];
            let kind = match record[0] {
                VALUE => return Ok(bytes.to_vec()),
                WRONG_VALUES => FailureKind::Corruption,
                _ => FailureKind::Collective,
            };
            Err(Error(kind.because(format!("on rank {rank}, {}", String::from_utf8_lossy(bytes)))))
        };
        records.chunks(RECORD_BYTES).enumerate().map(read).collect()
    }

    /// Fails on every rank if `own` is an error on any.
    pub fn agree<T>(&self, own: Result<T>) -> Result<T> {
        self.share(own.as_ref().map(|_| &[][..]).map_err(Clone::clone)).and(own)
    }

    /// The largest of the ranks' values.
    pub fn largest(&self, own: f64) -> Result<f64> {
        let all = self.share(Ok(&own.to_ne_bytes()))?;
        let values = all.iter().filter_map(|bytes| bytes.first_chunk().copied());
        Ok(values.map(f64::from_ne_bytes).fold(own, f64::max))
    }
}

#[cfg(test)]
mod tests {
    use super::super::shared_memory::tests::on_ranks;
    use super::*;

    #[test]
    fn all_ranks_hear_the_same_values_and_the_first_error() {
        on_ranks(3, |link| {
            let (rank, bootstrap) = (link.rank(), Bootstrap(Some(link.0)));
            assert_eq!(bootstrap.share(Ok(&vec![7; rank])).unwrap(), [vec![], vec![7], vec![7, 7]]);
            assert_eq!(bootstrap.largest([2.0, 5.0, 3.0][rank]).unwrap(), 5.0);
            let own = if rank == 0 { Ok(()) } else { Err(Error::fault("é".repeat(200))) };
            let Error(failure) = bootstrap.agree(own).unwrap_err();
            assert!(failure.message.starts_with("on rank 1, éé"));
            assert_eq!(failure.kind, FailureKind::Collective);
            assert_eq!(bootstrap.agree(Ok(rank)).unwrap(), rank);
        });
    }
}
