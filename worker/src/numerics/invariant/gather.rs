//! Joins the columns that the ranks have computed into one matrix.

use tch::Tensor;

use crate::collective::Group;
use crate::error::Result;

/// Takes this rank's part, padded to the widest, each rank's width, and the result's width.
pub type Gather = fn(&Group, &Tensor, &[usize], usize) -> Result<Tensor>;

pub fn all_gather_columns(
    group: &Group,
    part: &Tensor,
    widths: &[usize],
    total: usize,
) -> Result<Tensor> {
    let ((tokens, widest), total) = (part.size2()?, total as i64);
    let parts = group.all_gather(part)?;
    // One token's parts are in place already, unless there is padding between them.
    if tokens == 1 && widths[..widths.len() - 1].iter().all(|&width| width as i64 == widest) {
        return Ok(parts.f_view([-1])?.f_narrow(0, 0, total)?.f_view([1, total])?);
    }
    let parts = parts.f_unbind(0)?.into_iter().zip(widths);
    let parts = parts.map(|(part, &width)| Ok(part.f_narrow(1, 0, width as i64)?));
    Ok(Tensor::f_cat(&parts.collect::<Result<Vec<_>>>()?, 1)?)
}

/// The stand-in for `bench decode --shard-of`, where one shard is timed without its peers. Its own
/// columns are repeated in place of theirs, so no collective runs.
pub fn repeat_own_columns(_: &Group, part: &Tensor, _: &[usize], total: usize) -> Result<Tensor> {
    let (width, total) = (part.size2()?.1, total as i64);
    let copies = part.f_repeat([1, (total + width - 1) / width])?;
    Ok(copies.f_narrow(1, 0, total)?.f_contiguous()?)
}
