//! [`Ops`] on our own fused kernels, which read an activation in place and round it once.

use tch::{Kind, Tensor};

use super::libtorch::Libtorch;
use super::{GroupNorm, Norm, Ops};
use crate::error::{Error, Result};
use crate::kernels::{Build, Source, kernel_struct, source};
use crate::sys::cuda::{Card, Stream};
use crate::sys::kernel::{Address, Kernel};

pub const SOURCE: Source = source!("", "fused.cu", Slicing);
const THREADS: usize = 256;
/// How many neighbouring channels a thread takes.
const PACK: usize = 8;
const STRIP_CHANNELS: usize = 64;
/// An image is cut into slices by its size alone, so no sum's order depends on the card.
const MIN_SLICE_PIXELS: usize = 128;
const MAX_SLICES: usize = 512;
/// A warp holds a row in its registers. No published UNet is wider.
const MAX_LAYER_NORM_WIDTH: usize = 1280;

pub struct Fused {
    stream: Stream,
    kind: Kind,
    group_norm_moments: Kernel,
    group_norm_coefficients: Kernel,
    group_norm_apply: Kernel,
    add_and_layer_norm: Kernel,
    geglu: Kernel,
    add_bias: Kernel,
}

pub fn build(kind: Kind) -> Build {
    Build::new(kind, &[])
        .define("THREADS", THREADS)
        .define("PACK", PACK)
        .define("STRIP_CHANNELS", STRIP_CHANNELS)
        .define("MAX_LAYER_NORM_WIDTH", MAX_LAYER_NORM_WIDTH)
}

impl Fused {
    pub fn load(card: Card, stream: Stream, kind: Kind) -> Result<Self> {
        let [module] = build(kind).load(card, [SOURCE])?;
        Ok(Self {
            stream,
            kind,
            group_norm_moments: module.kernel("group_norm_moments")?,
            group_norm_coefficients: module.kernel("group_norm_coefficients")?,
            group_norm_apply: module.kernel("group_norm_apply")?,
            add_and_layer_norm: module.kernel("add_and_layer_norm")?,
            geglu: module.kernel("geglu")?,
            add_bias: module.kernel("add_bias")?,
        })
    }

    /// Checks the dtype and layout, since a kernel would silently misread any other tensor.
    fn address(&self, tensor: &Tensor) -> Result<Address> {
        if tensor.kind() != self.kind || !tensor.is_contiguous() {
            return Err(Error::fault(format!("a kernel needs contiguous {:?}", self.kind)));
        }
        Ok(Address::of(tensor))
    }

    fn address_or_null(&self, tensor: Option<&Tensor>) -> Result<Address> {
        tensor.map_or(Ok(Address::NULL), |tensor| self.address(tensor))
    }
}

impl Ops for Fused {
    fn group_norm(&self, image: &Tensor, norm: &GroupNorm) -> Result<Tensor> {
        let ((batch, ..), (rows, channels)) = (image.size4()?, rows_and_width(image)?);
        if !channels.is_multiple_of(PACK) {
            return Libtorch.group_norm(image, norm);
        }
        let GroupNorm { norm: Norm { weight, bias, epsilon }, groups, shift, then_silu } = *norm;
        let pixels = rows / batch as usize;
        let slice_pixels = pixels.div_ceil(MAX_SLICES).next_multiple_of(MIN_SLICE_PIXELS);
        let slices = pixels.div_ceil(slice_pixels);
        let shape = Slicing {
            pixels: pixels as i32,
            channels: channels as i32,
            slice_pixels: slice_pixels as i32,
            slices: slices as i32,
        };
        let pairs =
            |count: usize| Tensor::f_empty([batch, count as i64, 2], (Kind::Float, image.device()));
        let buffers = [pairs(slices * channels)?, pairs(channels)?, image.f_empty_like()?];
        let [moments, coefficients, output] = buffers.each_ref().map(Address::of);
        let shift_stride = if shift.is_some_and(|it| it.dim() == 2) { shape.channels } else { 0 };
        let (image, shift) = (self.address(image)?, self.address_or_null(shift)?);
        let (weight, bias) = (self.address(weight)?, self.address(bias)?);

        let strips = [channels.div_ceil(STRIP_CHANNELS), slices, batch as usize];
        self.group_norm_moments.launch(
            self.stream,
            strips,
            THREADS,
            &[&shape, &image, &moments],
        )?;
        self.group_norm_coefficients.launch(
            self.stream,
            [groups, 1, batch as usize],
            THREADS,
            &[
                &shape,
                &moments,
                &shift,
                &shift_stride,
                &weight,
                &bias,
                &(epsilon as f32),
                &coefficients,
            ],
        )?;
        self.group_norm_apply.launch(
            self.stream,
            strips,
            THREADS,
            &[&shape, &image, &coefficients, &i32::from(then_silu), &output],
        )?;
        let [_, _, output] = buffers;
        Ok(output)
    }

    fn add_and_layer_norm(
        &self,
        hidden: &mut Tensor,
        delta: Option<&Tensor>,
        norm: &Norm,
    ) -> Result<Tensor> {
        let (rows, width) = rows_and_width(hidden)?;
        if !width.is_multiple_of(PACK) || width > MAX_LAYER_NORM_WIDTH {
            return Libtorch.add_and_layer_norm(hidden, delta, norm);
        }
        let output = hidden.f_empty_like()?;
        self.add_and_layer_norm.launch(
            self.stream,
            [rows.div_ceil(THREADS / 32), 1, 1],
            THREADS,
            &[
                &self.address(hidden)?,
                &self.address_or_null(delta)?,
                &self.address(norm.weight)?,
                &self.address(norm.bias)?,
                &(norm.epsilon as f32),
                &(rows as i32),
                &(width as i32),
                &Address::of(&output),
            ],
        )?;
        Ok(output)
    }

    fn geglu(&self, halves: &Tensor) -> Result<Tensor> {
        let width = rows_and_width(halves)?.1 / 2;
        let Some((packs, row_packs)) = in_packs(halves.numel() / 2, width) else {
            return Libtorch.geglu(halves);
        };
        let mut shape = halves.size();
        shape.pop();
        shape.push(width as i64);
        let output = Tensor::f_empty(shape, (self.kind, halves.device()))?;
        self.geglu.launch(
            self.stream,
            [(packs as usize).div_ceil(THREADS), 1, 1],
            THREADS,
            &[&self.address(halves)?, &packs, &row_packs, &Address::of(&output)],
        )?;
        Ok(output)
    }

    fn add_bias(&self, hidden: Tensor, bias: &Tensor, shortcut: Option<&Tensor>) -> Result<Tensor> {
        let Some((packs, row_packs)) = in_packs(hidden.numel(), bias.numel()) else {
            return Libtorch.add_bias(hidden, bias, shortcut);
        };
        let (bias, shortcut) = (self.address(bias)?, self.address_or_null(shortcut)?);
        self.add_bias.launch(
            self.stream,
            [(packs as usize).div_ceil(THREADS), 1, 1],
            THREADS,
            &[&self.address(&hidden)?, &bias, &shortcut, &packs, &row_packs],
        )?;
        Ok(hidden)
    }
}

kernel_struct! {
    struct Slicing {
        pixels: i32,
        channels: i32,
        slice_pixels: i32,
        slices: i32,
    }
}

fn rows_and_width(tensor: &Tensor) -> Result<(usize, usize)> {
    let (rows, width) = tensor.f_flatten(0, -2)?.size2()?;
    Ok((rows as usize, width as usize))
}

/// The number of packs in all and per row, if rows are made of whole packs.
fn in_packs(values: usize, width: usize) -> Option<(i32, i32)> {
    let packs = i32::try_from(values / PACK).ok()?;
    width.is_multiple_of(PACK).then_some((packs, (width / PACK) as i32))
}
