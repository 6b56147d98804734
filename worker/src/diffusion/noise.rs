//! A job's noise. All its images draw from one CPU generator in turn, so a rank reaches its own
//! draws by making and dropping those before them.

use crynux_protocol::diffusion::ImageJob;
use tch::{Kind, Tensor};

use crate::collective::Group;
use crate::device::Device;
use crate::error::Result;
use crate::sys::torch::{Generator, pinned};

pub struct NoiseGenerator {
    seed: u64,
    shape: [i64; 4],
    /// The dtypes of one image's draws, in order. The dtype decides how many numbers a draw uses
    /// up.
    kinds: Vec<Kind>,
    generator: Generator,
    drawn: usize,
}

impl NoiseGenerator {
    pub fn new(job: &ImageJob, shape: [i64; 4], kind: Kind) -> Result<Self> {
        let later = job.steps.iter().filter_map(|step| step.noise);
        let later = later.map(|noise| if noise.is_float32 { Kind::Float } else { kind });
        let kinds = [kind].into_iter().chain(later).collect();
        let generator = Generator::new(tch::Device::Cpu, job.seed)?;
        Ok(Self { seed: job.seed, shape, kinds, generator, drawn: 0 })
    }

    /// Makes an image's first noise the next draw.
    pub fn seek(&mut self, group: &Group, image: usize) -> Result<()> {
        let wanted = image * self.kinds.len();
        if self.drawn > wanted {
            (self.generator, self.drawn) = (Generator::new(tch::Device::Cpu, self.seed)?, 0);
        }
        while self.drawn < wanted {
            drop(self.draw(false)?);
            group.tick()?;
        }
        Ok(())
    }

    /// The next draw in float32, copied to the device without waiting for it.
    pub fn next(&mut self, device: Device) -> Result<Tensor> {
        let noise = self.draw(device.stream().is_some())?;
        Ok(noise.f_to_device_(device.torch(), noise.kind(), true, false)?.f_to_kind(Kind::Float)?)
    }

    fn draw(&mut self, is_pinned: bool) -> Result<Tensor> {
        let kind = self.kinds[self.drawn % self.kinds.len()];
        let mut noise = match is_pinned {
            true => pinned(&self.shape, kind)?,
            false => Tensor::f_empty(self.shape, (kind, tch::Device::Cpu))?,
        };
        self.generator.normal(&mut noise)?;
        self.drawn += 1;
        Ok(noise)
    }
}
