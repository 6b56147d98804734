//! A pipeline as a row of units, of which each rank holds a run.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::description::DType;
use crate::plan::Plan;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pipeline {
    /// For messages: no arithmetic depends on it.
    pub family: String,
}

/// The smallest piece that is placed: a text encoder, a block of the UNet, the VAE or the checker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unit {
    pub name: String,
    pub is_of_unet: bool,
    pub parameters: u64,
    pub weight_bytes: u64,
    /// What it keeps until the rank's last unit has run, such as skip connections.
    pub kept_bytes: u64,
    /// Its peak while it runs.
    pub scratch_bytes: u64,
}

impl Pipeline {
    /// In the order in which they run, with their costs for one image of so many pixels.
    pub fn units(&self, _dtype: DType, _pixels: usize) -> Vec<Unit> {
        Vec::new()
    }

    /// Where the UNet is among the units.
    pub fn unet_units(&self) -> Range<usize> {
        let units = self.units(DType::Float32, 0);
        let first = units.iter().take_while(|unit| !unit.is_of_unet).count();
        first..first + units.iter().filter(|unit| unit.is_of_unet).count()
    }

    /// In a pipeline's plan, a rank's `layers` are its units, and the context is in pixels.
    pub fn weight_bytes(&self, plan: &Plan, rank: usize) -> u64 {
        let units = self.units(plan.dtype, 0);
        units[plan.ranks[rank].layers.clone()].iter().map(|unit| unit.weight_bytes).sum()
    }
}
