//! Runs independent work on side streams. One token's operations are too small to fill a card
//! alone.

use tch::{Device, Kind, Tensor};

use crate::error::Result;
use crate::nn::{Linear, WeightAndBias};
use crate::sys::cuda::Stream;
use crate::sys::torch;

/// A fork inside another needs the other stream. libtorch hands a stream its freed memory again at
/// once, when the main stream may not have read the inner fork's results yet.
#[derive(Clone, Copy)]
pub enum Fork {
    Outer,
    Inner,
}

pub struct SideStreams {
    main: Stream,
    sides: [Stream; 2],
}

impl SideStreams {
    pub fn new(main: Stream, options: (Kind, Device)) -> Result<Self> {
        let side_streams = Self { main, sides: torch::side_streams()? };
        // cuBLAS takes a workspace for each stream at first use, which must not be in a graph.
        let weight = Tensor::f_zeros([64, 64], options)?;
        for bias in [None, Some(weight.f_get(0)?)] {
            let matrix = Linear::Float(WeightAndBias { weight: weight.shallow_clone(), bias });
            side_streams.project(&weight, [&matrix; 3])?;
        }
        Ok(side_streams)
    }

    /// The first matmul runs on the main stream, which then waits for the others.
    pub fn project<const N: usize>(
        &self,
        input: &Tensor,
        matrices: [&Linear; N],
    ) -> Result<Vec<Tensor>> {
        let sides = &self.sides[..N - 1];
        sides.iter().try_for_each(|side| side.wait_for(self.main))?;
        let streams = std::iter::once(&self.main).chain(sides);
        let on_stream = |(matrix, &stream): (&Linear, _)| {
            torch::use_stream(stream).and_then(|()| matrix.forward(input))
        };
        let matmuls = matrices.into_iter().zip(streams).map(on_stream).collect();
        torch::use_stream(self.main)?;
        sides.iter().try_for_each(|&side| self.main.wait_for(side))?;
        matmuls
    }

    /// `aside` may read only what was there before and outlives this call, and may not fork.
    /// Neither closure may call [`Self::project`], which takes the same streams.
    pub fn fork<A, B>(
        &self,
        fork: Fork,
        main: impl FnOnce() -> Result<A>,
        aside: impl FnOnce() -> Result<B>,
    ) -> Result<(A, B)> {
        let side = self.sides[fork as usize];
        side.wait_for(self.main)?;
        let both = main().and_then(|first| {
            torch::use_stream(side)?;
            Ok((first, aside()?))
        });
        torch::use_stream(self.main)?;
        self.main.wait_for(side)?;
        both
    }
}
