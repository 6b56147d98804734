//! The one device that a rank process owns.

use crynux_protocol::description::DType;
use crynux_protocol::message::{self, Runtime};
use tch::{Kind, Tensor};

use crate::error::{Error, Result};
use crate::sys::cuda::{self, Card, Stream};
use crate::sys::{nccl, os, torch};

#[derive(Clone, Copy)]
pub enum Device {
    Cpu { threads: usize },
    Cuda { card: Card, stream: Stream },
}

impl Device {
    /// Opens the device for the calling thread, which must do all the computing.
    pub fn open(wanted: &message::Device) -> Result<(Self, Runtime)> {
        torch::use_stock_settings()?;
        let mut libraries = vec![torch::describe()];
        let (device, opened) = match *wanted {
            message::Device::Cpu { threads } => (Self::Cpu { threads }, wanted.clone()),
            message::Device::Cuda { .. } => {
                // This comes before any other CUDA call, so that no context is made anywhere else.
                let card = Card::open()?;
                let stream = torch::new_stream()?;
                torch::use_stream(stream)?;
                libraries.extend([cuda::describe()?, nccl::describe()?]);
                (Self::Cuda { card, stream }, message::Device::Cuda { uuid: card.uuid()? })
            }
        };
        tch::set_num_threads(device.threads() as i32);
        device.run_a_kernel().map_err(|error| {
            if !error.0.message.contains("no kernel image") {
                return error;
            }
            Error::configuration(format!("{} has no kernels for this card", libraries[0]))
        })?;
        let has_peer_access = match device {
            Self::Cpu { .. } => false,
            Self::Cuda { card, .. } => card.has_peer_access()?,
        };
        Ok((device, Runtime { device: opened, libraries, has_peer_access }))
    }

    /// This also makes cuBLAS take its workspace now, outside any graph.
    fn run_a_kernel(&self) -> Result<()> {
        let ones = Tensor::f_ones([8, 8], (Kind::Float, self.torch()))?;
        let total = ones.f_mm(&ones)?.f_sum(None)?.f_double_value(&[])?;
        if total != 512.0 {
            return Err(Error::fault(format!("a test matmul gave {total} and not 512")));
        }
        Ok(())
    }

    pub fn torch(&self) -> tch::Device {
        match self {
            Self::Cpu { .. } => tch::Device::Cpu,
            Self::Cuda { .. } => tch::Device::Cuda(0),
        }
    }

    pub fn stream(&self) -> Option<Stream> {
        match *self {
            Self::Cpu { .. } => None,
            Self::Cuda { stream, .. } => Some(stream),
        }
    }

    /// How many host threads do arithmetic.
    pub fn threads(&self) -> usize {
        match *self {
            Self::Cpu { threads } => threads,
            Self::Cuda { .. } => 1,
        }
    }

    /// How many cores the process may use, by its affinity and its cgroup's quota.
    pub fn cores() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }

    /// Queues a copy of integers to the device.
    pub fn upload(&self, values: impl IntoIterator<Item = impl Into<i64>>) -> Result<Tensor> {
        let values: Vec<i64> = values.into_iter().map(Into::into).collect();
        Ok(Tensor::f_from_slice(&values)?.f_to_device_(self.torch(), Kind::Int64, true, false)?)
    }

    /// An uninitialised tensor that lasts long. On a card it is never cut from a cached block of
    /// activations, whose rest it would strand: libtorch keeps each stream's blocks apart. The
    /// device must be synchronised before it is dropped.
    pub fn allocate_apart(&self, shape: &[i64], kind: Kind) -> Result<Tensor> {
        let allocate = || Ok(Tensor::f_empty(shape, (kind, self.torch()))?);
        let Some(stream) = self.stream() else { return allocate() };
        torch::use_stream(torch::side_streams()?[0])?;
        let tensor = allocate();
        torch::use_stream(stream).and(tensor)
    }

    pub fn synchronize(&self) -> Result<()> {
        self.stream().map_or(Ok(()), Stream::synchronize)
    }

    /// The values of an int64 tensor that is nearly ready. It polls, since the card idles while a
    /// sleeping thread wakes.
    pub fn download(&self, tensor: &Tensor) -> Result<Vec<i64>> {
        let copy = tensor.f_to_device_(tch::Device::Cpu, Kind::Int64, true, false)?;
        if let Some(event) = self.stream().map(Stream::event).transpose()? {
            while event.is_pending() {
                std::thread::yield_now();
            }
            event.wait()?;
        }
        Ok(copy.try_into()?)
    }

    pub fn release_cached_memory(&self) -> Result<()> {
        if self.stream().is_some() {
            return torch::release_cached_memory();
        }
        os::trim_heap();
        Ok(())
    }
}

pub fn kind_of(dtype: DType) -> Kind {
    match dtype {
        DType::Float32 => Kind::Float,
        DType::Float16 => Kind::Half,
        DType::BFloat16 => Kind::BFloat16,
    }
}
