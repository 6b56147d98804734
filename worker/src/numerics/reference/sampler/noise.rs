//! The exponential noise that turns probabilities into a draw: one value for each logit.

use std::sync::mpsc::{self, Receiver};
use std::thread;

use tch::{Kind, Tensor};

use crate::device::Device;
use crate::error::{Error, Result};
use crate::sys::torch::Generator;

pub enum Noise {
    OnDemand(Generator),
    Ahead(Receiver<Result<Tensor>>),
}

impl Noise {
    pub fn drawn_on(device: Device, seed: u64) -> Result<Self> {
        Generator::new(device.torch(), seed).map(Self::OnDemand)
    }

    /// The CPU takes milliseconds for a large vocabulary, so a thread draws each step's `count`
    /// values while the card computes its logits. The thread ends when this is dropped.
    pub fn drawn_ahead(seed: u64, count: usize) -> Result<Self> {
        let mut generator = Generator::new(tch::Device::Cpu, seed)?;
        let mut draw = move || {
            let mut noise = Tensor::f_empty([count as i64], (Kind::Float, tch::Device::Cpu))?;
            generator.exponential(&mut noise).map(|()| noise)
        };
        let (sender, receiver) = mpsc::sync_channel(0);
        thread::Builder::new()
            .name("noise".into())
            .spawn(move || while sender.send(draw()).is_ok() {})
            .map_err(|error| Error::fault(format!("cannot start a thread to sample: {error}")))?;
        Ok(Self::Ahead(receiver))
    }

    pub fn next_like(&mut self, scores: &Tensor) -> Result<Tensor> {
        match self {
            Self::OnDemand(generator) => {
                let mut noise = scores.f_empty_like()?;
                generator.exponential(&mut noise).map(|()| noise)
            }
            Self::Ahead(receiver) => {
                let noise = receiver.recv().map_err(|_| Error::fault("the noise has ended"))??;
                Ok(noise.f_view_as(scores)?)
            }
        }
    }
}
