//! Independent products side by side. One token's products are too small to fill a card alone.

use tch::{Device, Kind, Tensor};

use super::ops::project;
use super::stage::Affine;
use crate::error::Result;
use crate::sys::cuda::Stream;
use crate::sys::torch;

pub struct Branches {
    main: Stream,
    sides: [Stream; 2],
}

impl Branches {
    pub fn new(main: Stream, options: (Kind, Device)) -> Result<Self> {
        let branches = Self { main, sides: torch::side_streams()? };
        // cuBLAS takes a workspace for each stream at first use, which must not be in a graph.
        let weight = Tensor::f_zeros([64, 64], options)?;
        for bias in [None, Some(weight.f_get(0)?)] {
            let matrix = Affine { weight: weight.shallow_clone(), bias };
            branches.project(&weight, [&matrix; 3])?;
        }
        Ok(branches)
    }

    /// The first product runs on the main stream, which then waits for the others.
    pub fn project<const N: usize>(
        &self,
        input: &Tensor,
        matrices: [&Affine; N],
    ) -> Result<Vec<Tensor>> {
        let sides = &self.sides[..N - 1];
        sides.iter().try_for_each(|side| side.follow(self.main))?;
        let streams = std::iter::once(&self.main).chain(sides);
        let on_stream =
            |(matrix, &stream)| torch::use_stream(stream).and_then(|()| project(input, matrix));
        let products = matrices.into_iter().zip(streams).map(on_stream).collect();
        torch::use_stream(self.main)?;
        sides.iter().try_for_each(|&side| self.main.follow(side))?;
        products
    }
}
