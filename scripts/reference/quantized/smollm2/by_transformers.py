"""transformers' block FP8. It takes only whole blocks, and 128 does not divide SmolLM2's width."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.integrations import finegrained_fp8

from reference.quantized.smollm2.common import Oracle, Tensors, write_by_module


def write(source: Path, folder: Path) -> Oracle:
    config: Any = transformers.FineGrainedFP8Config(weight_block_size=(64, 64))
    operations: Any = finegrained_fp8
    quantizer = operations.Fp8Quantize(SimpleNamespace(quantization_config=config))

    def encode(weight: torch.Tensor) -> Tensors:
        return dict(quantizer.convert({"weight": weight}))

    write_by_module(source, folder, config.to_dict(), encode)
    dequantize = quantizer.reverse_op._dequantize_one
    return lambda it: dequantize(it["weight"], it["weight_scale_inv"], torch.float32)
