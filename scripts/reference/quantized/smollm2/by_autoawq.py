"""AutoAWQ."""

from pathlib import Path
from types import SimpleNamespace

import torch
from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm

from reference.quantized.smollm2.common import Oracle, Tensors, as_linear, write_by_module

_BITS, _GROUP_SIZE = 4, 64


def write(source: Path, folder: Path) -> Oracle:
    # A real quantiser would start by loading a data set.
    quantizer = SimpleNamespace(w_bit=_BITS, group_size=_GROUP_SIZE, zero_point=True)

    def encode(weight: torch.Tensor) -> Tensors:
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, weight.half())
        layer = WQLinear_GEMM.from_linear(
            as_linear(rounded), _BITS, _GROUP_SIZE, scales=scales.T, zeros=zeros.T
        )
        return dict(layer.state_dict())

    settings = AwqConfig(q_group_size=_GROUP_SIZE, w_bit=_BITS).to_transformers_dict()
    write_by_module(source, folder, settings, encode)
    return lambda it: (
        dequantize_gemm(it["qweight"], it["qzeros"], it["scales"].float(), _BITS, _GROUP_SIZE).T
    )
