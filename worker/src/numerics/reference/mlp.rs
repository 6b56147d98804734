//! A dense MLP.

use crynux_protocol::description::{Activation, Layout, Part};
use tch::Tensor;

use super::layer::Parts;
use super::parallel::Products;
use crate::error::Result;
use crate::nn::{Affine, activate, gate_halves, project};

pub struct Mlp {
    widening: Widening,
    down: Affine,
}

enum Widening {
    Plain(Affine),
    /// The gate and `up`.
    Gated([Affine; 2]),
    /// The same in one product.
    Joined(Affine),
}

impl Mlp {
    pub fn load(parts: &mut Parts) -> Result<Self> {
        let widening = match (parts.model.gated_mlp, parts.model.layout) {
            (false, _) => Widening::Plain(parts.matrix(Part::Up)?),
            (true, Layout::Joined) => Widening::Joined(parts.joined(&[Part::Gate, Part::Up])?),
            (true, _) => Widening::Gated([parts.matrix(Part::Gate)?, parts.matrix(Part::Up)?]),
        };
        Ok(Self { widening, down: parts.matrix(Part::Down)? })
    }

    pub fn run(&self, products: &Products, input: &Tensor) -> Result<Tensor> {
        products.summed(&self.widen(products, input)?, &self.down)
    }

    fn widen(&self, products: &Products, input: &Tensor) -> Result<Tensor> {
        let activation = products.stage.model.activation;
        match &self.widening {
            Widening::Plain(up) => activate(&project(input, up)?, activation),
            Widening::Joined(both) => gate_halves(&products.gathered(input, both)?, activation),
            Widening::Gated(matrices) => {
                let [mut gate, up] = products.each(input, matrices.each_ref())?;
                match products.stage.fused.as_ref().filter(|_| activation == Activation::Silu) {
                    Some(fused) if fused.gate_by_silu(&mut gate, &up)? => Ok(gate),
                    _ => Ok(activate(&gate, activation)?.f_mul(&up)?),
                }
            }
        }
    }
}
