"""NVIDIA's ModelOpt."""

from pathlib import Path
from typing import Any

import torch
from modelopt.torch import export, quantization
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

from reference.quantized.smollm2.common import Oracle, Tensors, load_model


def _oracle(tensors: Tensors) -> Any:
    codes, scale = tensors["weight"], tensors["weight_scale"]
    if "weight_scale_2" not in tensors:
        scale = scale.view(-1, 1)
        return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    matrix = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
    second = tensors["weight_scale_2"]
    return matrix.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})


def write(source: Path, folder: Path, preset: str) -> Oracle:
    model = load_model(source)
    # The activations' scales are stored too, and must be calibrated on something.
    tokens = torch.arange(1000, 1016)[None]
    quantization.quantize(model, getattr(quantization, preset), lambda it: it(tokens))
    export.export_hf_checkpoint(model, export_dir=folder)
    return _oracle
