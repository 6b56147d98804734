"""AutoGPTQ, with `desc_act`. The columns' norms stand in for their activations."""

import runpy
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import torch

from reference.quantized.smollm2 import common
from reference.quantized.smollm2.common import Oracle, Tensors

_BITS, _GROUP_SIZE = 4, 64


def _from_file(path: str, name: str) -> Any:
    """The package as a whole cannot be imported beside this transformers."""
    return runpy.run_path(str(distribution("auto-gptq").locate_file(f"auto_gptq/{path}")))[name]


def write(source: Path, folder: Path) -> Oracle:
    layer_class = _from_file("nn_modules/qlinear/qlinear_cuda.py", "QuantLinear")
    quantizer = _from_file("quantization/quantizer.py", "Quantizer")()
    quantizer.configure(_BITS, perchannel=True, sym=True)

    def new_layer(inputs: int, outputs: int) -> Any:
        return layer_class(_BITS, _GROUP_SIZE, inputs, outputs, bias=False)

    def encode(weight: torch.Tensor) -> Tensors:
        order = weight.float().norm(dim=0).argsort(descending=True)
        places = order.argsort()
        groups = weight.float()[:, order].reshape(-1, _GROUP_SIZE)
        quantizer.find_params(groups, weight=True)
        rounded = quantizer.quantize(groups).view(weight.shape)[:, places]
        scales, zeros = (it.view(len(weight), -1) for it in (quantizer.scale, quantizer.zero))
        layer = new_layer(weight.shape[1], len(weight))
        layer.pack(common.as_linear(rounded), scales, zeros, (places // _GROUP_SIZE).int())
        return dict(layer.state_dict())

    settings = {"quant_method": "gptq", "bits": _BITS, "group_size": _GROUP_SIZE, "desc_act": True}
    common.write_by_module(source, folder, settings, encode)
    return lambda it: common.values_of_gptq(new_layer(len(it["g_idx"]), it["scales"].shape[1]), it)
