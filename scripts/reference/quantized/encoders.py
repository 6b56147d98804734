"""Rounds a matrix to each format and packs it, without the format's own package."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

_E4M3 = torch.float8_e4m3fn
_E4M3_MAX = 448.0
_E2M1 = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass(frozen=True)
class Encoded:
    # By their names within the module.
    tensors: dict[str, Tensor]
    # What they stand for, in float32.
    values: Tensor


# It takes `[outputs, inputs]` in float32.
Encoder = Callable[[Tensor], Encoded]


def _largest(weight: Tensor, rows: int, columns: int) -> Tensor:
    """The largest magnitude of each block."""
    padded = pad(weight.abs(), (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    return padded.reshape(len(padded) // rows, rows, -1, columns).amax((1, 3))


def _spread(scales: Tensor, rows: int, columns: int, like: Tensor) -> Tensor:
    repeated = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return repeated[: like.shape[0], : like.shape[1]]


def _words(integers: Tensor, bits: int) -> Tensor:
    """Packs each row as a stream of bits, the low ones first."""
    stream = (integers.to(torch.uint8)[..., None] >> torch.arange(bits).byte() & 1).flatten(1)
    stream = pad(stream, (0, -stream.shape[1] % 32)).reshape(len(stream), -1, 8)
    return (stream << torch.arange(8).byte()).sum(2, dtype=torch.uint8).view(torch.int32)


def fp8(
    rows: int | None,
    columns: int | None,
    scale_name: str = "weight_scale",
    dtype: torch.dtype = torch.float32,
) -> Encoder:
    """A scale covers so many rows and columns, where `None` is all."""

    def encode(weight: Tensor) -> Encoded:
        block = (rows or weight.shape[0], columns or weight.shape[1])
        scales = (_largest(weight, *block) / _E4M3_MAX).to(dtype)
        spread = _spread(scales, *block, weight)
        codes = (weight / spread).clamp(-_E4M3_MAX, _E4M3_MAX).to(_E4M3)
        stored = scales if rows else scales.view(())
        return Encoded({"weight": codes, scale_name: stored}, codes.float() * spread)

    return encode


def _e2m1(weight: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Two codes in each byte, and their values. Each weight has a scale."""
    nearest = torch.bucketize((weight / scales).abs(), (_E2M1[1:] + _E2M1[:-1]) / 2)
    codes = _words(nearest + 8 * (weight < 0), 4).view(torch.uint8)
    return codes, _E2M1[nearest] * weight.sign() * scales


def mxfp4(weight: Tensor) -> Encoded:
    """As compressed-tensors stores it."""
    exponents = _largest(weight, 1, 32).log2().floor() - 2
    # The smallest scale is subnormal in float32.
    exponents[7::64, 1] = -127
    codes, values = _e2m1(weight, _spread(exponents.exp2(), 1, 32, weight))
    return Encoded({"weight_packed": codes, "weight_scale": (exponents + 127).byte()}, values)


def gpt_oss_mxfp4(transposed: Tensor) -> Encoded:
    """Its floats are `[inputs, outputs]`, and transformers says what the codes stand for."""
    codes, scales = mxfp4(transposed.T).tensors.values()
    blocks = codes.view(*scales.shape, -1)
    (values,) = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)
    return Encoded({"weight_blocks": blocks, "weight_scales": scales}, values)


def nvfp4(is_modelopt: bool) -> Encoder:
    def encode(weight: Tensor) -> Encoded:
        step = weight.abs().max() / (_E2M1[-1] * _E4M3_MAX)
        scales = (_largest(weight, 1, 16) / _E2M1[-1] / step).clamp(max=_E4M3_MAX).to(_E4M3)
        spread = _spread(scales, 1, 16, weight)
        spread = spread * step if is_modelopt else spread / (1 / step)
        codes, values = _e2m1(weight, spread)
        if is_modelopt:
            tensors = {"weight": codes, "weight_scale_2": step, "input_scale": torch.tensor(0.1)}
        else:
            tensors = {"weight_packed": codes, "weight_global_scale": (1 / step).view(1)}
        return Encoded(tensors | {"weight_scale": scales}, values)

    return encode


@dataclass(frozen=True)
class Integers:
    """Its methods are the encoders of the formats that store such integers."""

    bits: int = 4
    # -1 is a whole row.
    group_size: int = 128
    is_symmetric: bool = True
    # Matrices with one such text have their columns in the same shuffled groups.
    shuffled_by: str | None = None

    def _round(self, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """The codes, zero points, scales, each column's group, and the values."""
        depth, levels = weight.shape[1], 2**self.bits
        size = depth if self.group_size < 0 else self.group_size
        random = torch.Generator().manual_seed(zlib.crc32((self.shuffled_by or "").encode()))
        order = torch.randperm(depth, generator=random) if self.shuffled_by else torch.arange(depth)
        groups = order.argsort() // size
        scales = (_largest(weight[:, order], 1, size) / (levels // 2)).to(dtype)
        zeros = torch.full(scales.shape, levels // 2)
        if not self.is_symmetric:
            zeros += torch.randint(-1, 2, scales.shape, generator=random)
            # Both ends of the range occur, rarely enough to leave the model sane.
            zeros[5::64, 0], zeros[9::64, -1] = 0, levels - 1
        steps, offsets = scales.float()[:, groups], zeros[:, groups]
        codes = ((weight / steps).round().long() + offsets).clamp(0, levels - 1)
        return codes, zeros, scales, groups.int(), (codes - offsets) * steps

    def gptq(self, weight: Tensor) -> Encoded:
        """Version 1, as GPTQModel converts it."""
        encoded = self.gptq_v2(weight)
        zeros = self._round(weight, torch.float16)[1].T
        if 32 % self.bits:
            encoded.tensors["qzeros"] = _words((zeros - 1) % 2**self.bits, self.bits)
        else:
            encoded.tensors["qzeros"] -= _words(torch.ones_like(zeros), self.bits)
        return encoded

    def gptq_v2(self, weight: Tensor) -> Encoded:
        codes, zeros, scales, groups, values = self._round(weight, torch.float16)
        packed = {"qweight": _words(codes, self.bits).T, "qzeros": _words(zeros.T, self.bits)}
        return Encoded(packed | {"scales": scales.T, "g_idx": groups}, values)

    def awq(self, weight: Tensor) -> Encoded:
        def pack(integers: Tensor) -> Tensor:
            eights = torch.unflatten(integers.T, 1, (-1, 8))
            return _words(eights[..., _AWQ_ORDER].flatten(1), self.bits)

        codes, zeros, scales, _, values = self._round(weight, torch.float16)
        return Encoded({"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}, values)

    def pack_quantized(self, weight: Tensor) -> Encoded:
        codes, zeros, scales, groups, values = self._round(weight, torch.bfloat16)
        tensors = {"weight_packed": _words(codes, self.bits), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor(weight.shape)
        if not self.is_symmetric:
            tensors["weight_zero_point"] = _words(zeros.T, self.bits).T
        if self.shuffled_by:
            tensors["weight_g_idx"] = groups
        return Encoded(tensors, values)

    def int_quantized(self, weight: Tensor) -> Encoded:
        codes, zeros, scales, _, values = self._round(weight, torch.bfloat16)
        middle = 2 ** (self.bits - 1)
        tensors = {"weight": (codes - middle).char(), "weight_scale": scales}
        if not self.is_symmetric:
            tensors["weight_zero_point"] = (zeros - middle).char()
        return Encoded(tensors, values)
