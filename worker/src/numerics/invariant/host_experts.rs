//! Loads the experts that do not fit on a card into pinned host memory.

use tch::Tensor;

use crate::error::{Error, Result};
use crate::sys::host_memory::byte_size;
use crate::sys::kernel::Address;
use crate::sys::pinned::PinnedMemory;
use crate::sys::torch;
use crate::weights::{Loader, Matrix, Rows, Segment};

/// The weights of one segment's last experts, which follow those on the card.
pub struct HostSegment {
    /// Where the others are, by which the segment is known.
    pub residents: Address,
    pub memory: PinnedMemory,
    pub expert_bytes: usize,
}

/// Like [`Loader::expert_matrices`], but the weights of the last `in_host` experts are added to
/// `host`. Their row factors and column orders stay on the card.
pub fn load_matrices(
    loader: &mut Loader,
    experts: &[Vec<Rows>],
    is_gated: bool,
    in_host: usize,
    host: &mut Vec<HostSegment>,
) -> Result<Matrix> {
    let (residents, others) = experts.split_at(experts.len() - in_host);
    let mut matrix = loader.expert_matrices(residents, is_gated)?;
    if others.is_empty() {
        return Ok(matrix);
    }
    let own = matrix.segments.iter().map(|segment| HostSegment::new(segment.weights(), in_host));
    let (own, stream) = (own.collect::<Result<Vec<_>>>()?, torch::current_stream()?);
    // Each passes through the card, which converts and draws weights as it does for the others.
    for (place, parts) in others.chunks(1).enumerate() {
        let expert = loader.expert_matrices(parts, is_gated)?;
        if expert.segments.len() != own.len() {
            return Err(Error::configuration(
                "experts cannot be in host memory if only some have one column order (g_idx) for \
                 their gate and up projections",
            ));
        }
        for ((all, one), host) in matrix.segments.iter_mut().zip(&expert.segments).zip(&own) {
            let target = host.memory.address().plus(place * host.expert_bytes);
            stream.copy(target, Address::of(one.weights()), host.expert_bytes)?;
            if let (Segment::Packed(all), Segment::Packed(one)) = (all, one) {
                all.experts += 1;
                append(&mut all.factors, &one.factors)?;
                append(&mut all.column_order, &one.column_order)?;
            }
        }
    }
    host.extend(own);
    // The next weights would otherwise be cut from the blocks that these passed through.
    torch::release_cached_memory()?;
    Ok(matrix)
}

impl HostSegment {
    fn new(residents: &Tensor, count: usize) -> Result<Self> {
        let expert_bytes = byte_size(residents) / residents.size()[0] as usize;
        let memory = PinnedMemory::new(count * expert_bytes).map_err(|error| {
            Error::configuration(format!(
                "cannot pin another {} MiB of host memory for experts ({error}); free some, or use \
                 a shorter --context or more GPUs",
                (count * expert_bytes).div_ceil(1 << 20)
            ))
        })?;
        Ok(Self { residents: Address::of(residents), memory, expert_bytes })
    }
}

fn append(all: &mut Option<Tensor>, one: &Option<Tensor>) -> Result<()> {
    if let Some((all, one)) = all.as_mut().zip(one.as_ref()) {
        *all = Tensor::f_cat(&[&*all, one], 0)?;
    }
    Ok(())
}
