//! The temporary memory of bitsandbytes' matmuls.

use crynux_protocol::description::{Bitsandbytes, FourBit, Layout, Part, TensorSpec};

use super::allocator::with_fragmentation;
use super::{FLOAT32, RankShard};

/// With many rows a 4-bit matmul dequantises its matrix. A decode graph does so for the gate and
/// `up` side by side, and its pool also keeps the smaller matrices of attention.
const MATRICES: u64 = 3;
/// An 8-bit matmul's input as float16, its magnitudes, mask and codes take so many bytes a column.
/// So do its int32 sums and their float16 values.
const EIGHT_BIT_BYTES: u64 = 6;

#[derive(Default)]
pub struct BitsandbytesScratch {
    /// It also holds a matrix while that is quantised.
    pub matrices: u64,
    /// A matmul's input and result in other types than the model's.
    pub per_token: u64,
}

impl BitsandbytesScratch {
    pub fn new(&RankShard { model, dtype, .. }: &RankShard) -> Self {
        let own = dtype.bytes() as u64;
        let (element, per_column) = match model.bitsandbytes {
            None => return Self::default(),
            Some(Bitsandbytes::EightBit(_)) => (own, EIGHT_BIT_BYTES + own),
            Some(Bitsandbytes::FourBit(FourBit { compute_dtype, .. })) => {
                let element = compute_dtype.bytes() as u64;
                (element, element * u64::from(compute_dtype != dtype))
            }
        };
        // At most this many tensors, none of them larger, are one matrix.
        let joined = |tensor: &TensorSpec| match (tensor.id.part, model.layout) {
            (Part::Query, Layout::Joined) => 3,
            (Part::Gate, Layout::Joined) => 2,
            (Part::LinearValue, _) => 3,
            _ => 1,
        };
        let mut tensors = model.tensors();
        tensors.retain(|tensor| model.bitsandbytes_of(tensor).is_some());
        let largest = |size: fn(&TensorSpec) -> u64| {
            tensors.iter().map(|tensor| joined(tensor) * size(tensor)).max().unwrap_or(0)
        };
        let elements = largest(TensorSpec::elements);
        let scales = 2 * FLOAT32 * elements / FourBit::BLOCK as u64;
        let columns = largest(|tensor| (tensor.shape[0] + tensor.columns()) as u64);
        Self {
            matrices: MATRICES * elements * element + scales,
            per_token: with_fragmentation(columns * per_column),
        }
    }
}
