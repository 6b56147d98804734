//! The device that weights go to, and the way there through a block of host memory.

use crynux_protocol::progress::ProgressRecord;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tch::{Kind, Tensor};

use crate::device::Device;
use crate::error::{Error, Result};

/// How much of a file is read at once. Pinning larger blocks costs more time than they save.
pub const BLOCK_BYTES: usize = 32 << 20;
/// One thread copies from the page cache much more slowly than a card can take the bytes.
const MAX_THREADS: usize = 16;

pub struct Target<'a> {
    pub device: Device,
    pub progress: &'a ProgressRecord,
    /// Kept for the whole load, since a block takes only about a millisecond.
    pub threads: ThreadPool,
}

impl<'a> Target<'a> {
    pub fn new(device: Device, world_size: usize, progress: &'a ProgressRecord) -> Result<Self> {
        let count = (Device::cores() / world_size).clamp(1, MAX_THREADS);
        let threads = ThreadPoolBuilder::new().num_threads(count).build().map_err(|error| {
            Error::configuration(format!("cannot start {count} threads to read weights: {error}"))
        })?;
        Ok(Self { device, progress, threads })
    }

    /// Memory for a weight.
    pub fn empty(&self, shape: &[usize], kind: Kind) -> Result<Tensor> {
        let device = self.device.torch();
        // Blocks arrive on a card in a temporary. Its memory is held meanwhile, or the allocator
        // would put this weight there, and take a new segment for the next block.
        let temporary = || Tensor::f_empty([BLOCK_BYTES as i64], (Kind::Uint8, device));
        let _held = device.is_cuda().then(temporary).transpose()?;
        Ok(Tensor::f_empty(Vec::from_iter(shape.iter().map(|&size| size as i64)), (kind, device))?)
    }

    pub fn copy_of(&self, host: &Tensor) -> Result<Tensor> {
        let mut copy = self.empty(&[host.numel()], host.kind())?.f_view_as(host)?;
        copy.f_copy_(host)?;
        Ok(copy)
    }

    /// Fills `block` with what `produce` puts in host memory of the same shape and of kind `stored`.
    pub fn write(
        &self,
        mut block: Tensor,
        stored: Kind,
        produce: impl FnOnce(&mut Tensor) -> Result<()>,
    ) -> Result<()> {
        let mut staging = match self.device {
            Device::Cpu { .. } if stored == block.kind() && block.is_contiguous() => {
                block.shallow_clone()
            }
            Device::Cpu { .. } => Tensor::f_empty(block.size(), (stored, tch::Device::Cpu))?,
            // libtorch reuses a pinned block once its copy to the card has ended.
            Device::Cuda { .. } => crate::sys::torch::pinned(&block.size(), stored)?,
        };
        produce(&mut staging)?;
        if staging.data_ptr() != block.data_ptr() {
            // The conversion is faster on the card, and rounds as it would on the host.
            block.f_copy_(&staging.f_to_device_(block.device(), stored, true, false)?)?;
        }
        self.progress.tick();
        Ok(())
    }
}
