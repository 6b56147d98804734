//! How the columns of a matrix are divided among the ranks that compute them.

use tch::Tensor;

use crate::error::Result;

/// Each rank's width. A rank's part is padded to the widest.
pub struct Columns(Vec<usize>);

impl Columns {
    pub fn new(widths: Vec<usize>) -> Self {
        Self(widths)
    }

    /// For a shard that is timed alone: its peers are taken to have as many columns as it has.
    pub fn repeating(own: usize, total: usize) -> Self {
        Self((0..total).step_by(own).map(|start| own.min(total - start)).collect())
    }

    pub fn ranks(&self) -> usize {
        self.0.len()
    }

    pub fn of_rank(&self, rank: usize) -> usize {
        self.0[rank]
    }

    pub fn widest(&self) -> usize {
        self.0.iter().copied().max().unwrap_or_default()
    }

    pub fn total(&self) -> usize {
        self.0.iter().sum()
    }

    /// Each rank's first column, and then the total.
    pub(super) fn starts(&self) -> impl Iterator<Item = usize> {
        (0..=self.ranks()).map(|rank| self.0[..rank].iter().sum())
    }

    /// An uninitialised matrix of all the columns, of the type of `part`.
    pub(super) fn new_whole(&self, rows: i64, part: &Tensor) -> Result<Tensor> {
        Ok(Tensor::f_empty([rows, self.total() as i64], (part.kind(), part.device()))?)
    }

    /// Joins `[ranks, rows, widest]` into `[rows, total]`.
    pub(super) fn join(&self, parts: &Tensor) -> Result<Tensor> {
        let (total, before_last) = (self.total() as i64, &self.0[..self.ranks() - 1]);
        // One row's parts are in place already, unless there is padding between them.
        if parts.size3()?.1 == 1 && before_last.iter().all(|&width| width == self.widest()) {
            return Ok(parts.f_reshape([-1])?.f_narrow(0, 0, total)?.f_view([1, total])?);
        }
        let parts = parts.f_unbind(0)?.into_iter().zip(&self.0);
        let parts = parts.map(|(part, &width)| Ok(part.f_narrow(1, 0, width as i64)?));
        Ok(Tensor::f_cat(&parts.collect::<Result<Vec<_>>>()?, 1)?)
    }
}
