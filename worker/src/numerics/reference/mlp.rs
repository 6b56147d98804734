//! A dense MLP.

use crynux_protocol::description::{self, Activation, Layout, Part};
use tch::Tensor;

use super::layer::LayerLoader;
use super::parallel::ParallelMatmul;
use crate::error::Result;
use crate::nn::{Linear, activate, gate_halves};

pub struct Mlp {
    activation: Activation,
    up_projection: UpProjection,
    down: Linear,
}

enum UpProjection {
    Plain(Linear),
    /// The gate and `up`.
    Gated([Linear; 2]),
    /// The gate and `up` in one matmul.
    Joined(Linear),
}

impl Mlp {
    pub fn load(parts: &mut LayerLoader, settings: description::Mlp) -> Result<Self> {
        let up_projection = match (settings.is_gated, parts.model.layout) {
            (false, _) => UpProjection::Plain(parts.linear(Part::Up)?),
            (true, Layout::Joined) => UpProjection::Joined(parts.joined(&[Part::Gate, Part::Up])?),
            (true, _) => UpProjection::Gated([parts.linear(Part::Gate)?, parts.linear(Part::Up)?]),
        };
        Ok(Self { activation: settings.activation, up_projection, down: parts.linear(Part::Down)? })
    }

    pub fn run(&self, matmuls: &ParallelMatmul, input: &Tensor) -> Result<Tensor> {
        matmuls.row_parallel(&self.project_up(matmuls, input)?, &self.down)
    }

    fn project_up(&self, matmuls: &ParallelMatmul, input: &Tensor) -> Result<Tensor> {
        let activation = self.activation;
        match &self.up_projection {
            UpProjection::Plain(up) => activate(&up.forward(input)?, activation),
            UpProjection::Joined(both) => {
                gate_halves(&matmuls.column_parallel(input, both)?, activation)
            }
            UpProjection::Gated(matrices) => {
                let [mut gate, up] = matmuls.each(input, matrices.each_ref())?;
                match matmuls.stage.fused.as_ref().filter(|_| activation == Activation::Silu) {
                    Some(fused) if fused.silu_and_mul(&mut gate, &up)? => Ok(gate),
                    _ => Ok(activate(&gate, activation)?.f_mul(&up)?),
                }
            }
        }
    }
}
