//! Launches the kernels of `experts.cu`. Routes never leave the card.

use std::cell::Cell;

use crynux_protocol::description::Experts;
use tch::{Kind, Tensor};

use super::abi::{self, EpilogueArgs, ExpertOperands, ExpertPlaces};
use super::kernels::{CudaKernels, THREADS, WARPS, epilogue_args};
use super::narrow::{NARROW_THREADS, NARROW_TOKENS, Shape};
use super::prefill_matmul::{self, TILE_OUTPUTS, TILE_TOKENS};
use super::programs::{ExpertKernels, adds_shared};
use super::segments::Matmul;
use super::tiling;
use crate::error::{Error, Result};
use crate::numerics::invariant::backend::Epilogue;
use crate::numerics::invariant::feed_forward::Router;
use crate::numerics::invariant::layer::Linear;
use crate::sys::kernel::{Address, Argument};
use crate::weights::Segment;

pub struct Routes {
    /// The router's result, until a kernel has been given it to choose by.
    logits: Cell<Option<Tensor>>,
    /// The router's vectors, which live as long as the stage.
    choice_bias: Address,
    expert_scales: Address,
    /// Whether a matmul has been queued that waits for the routes.
    is_used: Cell<bool>,
    /// Each pick's expert.
    pub(super) experts: Tensor,
    weights: Tensor,
    /// The picks sorted by expert. A decode step on tensor cores needs none.
    tiles: Option<Tensor>,
}

impl Routes {
    /// The logits must be kept until the kernel is queued.
    fn with_logits(&self, logits: &Option<Tensor>) -> abi::Routes {
        let [experts, weights] = [&self.experts, &self.weights].map(Address::of);
        let Self { choice_bias, expert_scales, .. } = *self;
        abi::Routes {
            logits: Address::or_null(logits),
            choice_bias,
            expert_scales,
            experts,
            weights,
        }
    }

    /// The sorted picks, and how many tiles they have.
    pub(super) fn tiles(&self) -> Result<(Address, usize)> {
        let tiles = self.tiles.as_ref().ok_or_else(|| Error::fault("the picks were not sorted"))?;
        Ok((Address::of(tiles), tiles.size2()?.0 as usize))
    }
}

impl CudaKernels<'_> {
    fn expert_kernels(&self) -> Result<&ExpertKernels> {
        self.programs.experts.as_ref().ok_or_else(|| Error::fault("the model has no experts"))
    }

    pub(super) fn choose_experts(&self, router: &Router, logits: &Tensor) -> Result<Routes> {
        let settings @ Experts { count, active, .. } = self.stage.experts()?;
        let (kernels, picks) = (self.expert_kernels()?, self.tokens * active);
        let experts = self.empty(Kind::Int, picks, 1)?;
        let weights =
            self.empty(Kind::Float, self.tokens, active + usize::from(adds_shared(&settings)))?;
        let logits = Cell::new(Some(logits.shallow_clone()));
        let routes = Routes {
            logits,
            choice_bias: Address::or_null(&router.choice_bias),
            expert_scales: Address::or_null(&router.expert_scales),
            is_used: Cell::new(false),
            experts,
            weights,
            tiles: None,
        };
        // In a decode step the first matmul may choose by itself.
        if self.prompt.is_none() && kernels.matmuls.is_some() {
            return Ok(routes);
        }
        self.finish_routing(&routes)?;
        // Each expert leaves at most one tile partly filled.
        let max_tiles = picks / TILE_TOKENS + count.min(picks);
        let tiles = self.empty(Kind::Int, max_tiles, 1 + TILE_TOKENS)?;
        let arguments: &[&dyn Argument] = &[
            &Address::of(&routes.experts),
            &(picks as i32),
            &Address::of(&tiles),
            &(max_tiles as i32),
        ];
        kernels.sort_picks.launch(self.stream, [1, 1, 1], 1024, arguments)?;
        Ok(Routes { tiles: Some(tiles), ..routes })
    }

    /// Chooses the experts, unless that has been done.
    fn finish_routing(&self, routes: &Routes) -> Result<()> {
        let logits @ Some(_) = routes.logits.take() else { return Ok(()) };
        let arguments: &[&dyn Argument] =
            &[&self.batch(), &routes.with_logits(&logits), &(self.tokens as i32)];
        let grid = [self.tokens.div_ceil(WARPS), 1, 1];
        self.expert_kernels()?.route.launch(self.stream, grid, THREADS, arguments)
    }

    /// Brings any picks from host memory, for the layer that has these `weights`.
    fn fetch_experts(&self, routes: &Routes, weights: &Tensor) -> Result<()> {
        let Some(host) = self.host_experts.filter(|it| it.places(weights).is_some()) else {
            return Ok(());
        };
        self.finish_routing(routes)?;
        let active = self.stage.experts()?.active;
        host.fetch(weights, &routes.experts, self.prompt.map(|tokens| tokens.numel() * active))
    }

    pub(super) fn expert_places(&self, weights: &Tensor) -> ExpertPlaces {
        self.host_experts.and_then(|host| host.places(weights)).unwrap_or_default()
    }

    pub(super) fn launch_expert_matmul(
        &self,
        routes: &Routes,
        input: &Tensor,
        Linear { weight, bias }: &Linear,
        is_gated: bool,
        width: usize,
    ) -> Result<Tensor> {
        let has_tensor_cores = self.expert_kernels()?.matmuls.is_some()
            || weight.segments.iter().any(|segment| matches!(segment, Segment::Packed(_)));
        let is_prefill = self.prompt.is_some() && has_tensor_cores;
        let epilogue = if is_gated { Epilogue::Activate } else { Epilogue::Identity };
        let (rows, experts) = (routes.experts.numel(), Some(&routes.experts));
        let matmul =
            Matmul { weight, bias: bias.as_ref(), experts, epilogue, rows, width, is_prefill };
        if !routes.is_used.get() {
            self.fetch_experts(routes, weight.segments[0].weights())?;
        }
        // See `await_routes` in `picks.cuh`.
        let knows_routes = routes.is_used.replace(true) && !is_gated;
        self.by_segment(matmul, |segment, _, args| match segment {
            Segment::Dense(it) => self.dense_expert_matmul((routes, knows_routes), input, it, args),
            Segment::Packed(it) => {
                self.finish_routing(routes)?;
                self.packed_expert_matmul((routes, knows_routes), input, it, args)
            }
        })
    }

    fn dense_expert_matmul(
        &self,
        (routes, knows_routes): (&Routes, bool),
        input: &Tensor,
        matrices: &Tensor,
        args: &EpilogueArgs,
    ) -> Result<()> {
        let (kernels, picks) = (self.expert_kernels()?, routes.experts.numel());
        let (experts, (_, rows, depth)) = (self.stage.experts()?.count, matrices.size3()?);
        let operands = ExpertOperands {
            input: Address::of(input),
            matrices: Address::of(matrices),
            places: self.expert_places(matrices),
            rows: rows as i32,
            depth: depth as i32,
            picks_per_input: (picks / input.size2()?.0 as usize) as i32,
            knows_routes: knows_routes.into(),
        };
        let (rows, chosen) = (rows as usize, Address::of(&routes.experts));
        match &kernels.matmuls {
            Some(matmuls) if self.prompt.is_some() => {
                let (tiles, count) = routes.tiles()?;
                let grid = [count, rows.div_ceil(TILE_OUTPUTS), 1];
                let arguments: &[&dyn Argument] = &[&operands, &tiles, &args.result, &args.width];
                matmuls.prefill.launch(self.stream, grid, prefill_matmul::THREADS, arguments)
            }
            Some(matmuls) if self.tokens <= NARROW_TOKENS && picks <= NARROW_THREADS => {
                let (matrices, outputs) = (picks / self.tokens, args.outputs as usize);
                let shape =
                    Shape { matrices, halves: rows / outputs, outputs, depth: depth as usize };
                let (launch, logits) =
                    (self.narrow.launch(&shape, self.tokens, 0), routes.logits.take());
                let arguments: &[&dyn Argument] = &[
                    &operands,
                    &self.batch(),
                    &routes.with_logits(&logits),
                    args,
                    &launch.schedule,
                ];
                launch.queue(&matmuls.decode_8, self.stream, picks, arguments)
            }
            Some(matmuls) => {
                self.finish_routing(routes)?;
                let grid = [rows.div_ceil(tiling::EXPERT.rows), picks.min(experts), 1];
                let arguments: &[&dyn Argument] = &[&operands, &chosen, &(picks as i32), args];
                matmuls.tiled.launch(self.stream, grid, tiling::EXPERT.threads(), arguments)
            }
            None => {
                let (tiles, count) = routes.tiles()?;
                let grid = [count, (args.outputs as usize).div_ceil(WARPS), 1];
                let arguments: &[&dyn Argument] = &[&operands, &tiles, args];
                kernels.fallback_matmul.launch(self.stream, grid, THREADS, arguments)
            }
        }
    }

    pub(super) fn launch_combine_experts(
        &self,
        routes: &Routes,
        picks: &Tensor,
        shared: Option<&Tensor>,
        epilogue: Epilogue,
        width: usize,
    ) -> Result<Tensor> {
        let (outputs, result) = (picks.size2()?.1 as usize, self.stage.matrix(self.tokens, width)?);
        let args = EpilogueArgs {
            put: self.put(&result),
            ..epilogue_args(epilogue, &result, outputs, width)
        };
        let shared = shared.map_or(Address::NULL, Address::of);
        self.expert_kernels()?.combine_experts.launch(
            self.stream,
            [self.tokens, outputs.div_ceil(THREADS), 1],
            THREADS,
            &[&Address::of(picks), &shared, &Address::of(&routes.weights), &args],
        )?;
        Ok(result)
    }
}
