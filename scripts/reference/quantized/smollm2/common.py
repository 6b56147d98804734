"""What the writers share. Each rounds to nearest, since calibration does not change a format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from reference.files import read_json, write_json
from reference.shapes import Json

WEIGHTS = "model.safetensors"
# One module's, by their names within it.
Tensors = dict[str, torch.Tensor]
# The package's own reading of a module, in float32.
Oracle = Callable[[Tensors], torch.Tensor]


def load_model(source: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype="auto")


def as_linear(weight: torch.Tensor) -> torch.nn.Linear:
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def write_by_module(
    source: Path, folder: Path, settings: Json, encode: Callable[[torch.Tensor], Tensors]
) -> None:
    """For packages that cannot save a whole model of this transformers, or without a GPU."""
    stored: dict[str, torch.Tensor] = {}
    for name, weight in load_file(source / WEIGHTS).items():
        own = encode(weight) if name.endswith("_proj.weight") else {"weight": weight}
        stored |= {name.removesuffix("weight") + key: it.contiguous() for key, it in own.items()}
    config = read_json(source / "config.json") | {"quantization_config": settings}
    write_json(folder / "config.json", config)
    save_file(stored, folder / WEIGHTS)


def values_of_gptq(layer: Any, tensors: Tensors) -> torch.Tensor:
    """GPTQ's layers only multiply, so they are given the identity."""
    layer.float().load_state_dict(tensors)
    values: torch.Tensor = layer(torch.eye(layer.infeatures))
    return values.T
