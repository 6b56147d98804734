"""Writes the hybrid model of the section `budget`, with its vision tower."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from reference.checkpoint import write_random_files
from reference.gpu_check.large_shapes import CONFIGS
from reference.vision.folder import write_all_but_weights
from reference.vision.models import MODELS, Model

# With these, 24 GiB hold a context of about 70,000 tokens, which is quick to fill.
_LAYERS = 17
_LARGEST_SIDE = 4096


def _real_widths(tiny: Model) -> Model:
    real = CONFIGS["qwen3.5-27b"]["cuda"]
    layer_types = real["text_config"]["layer_types"][:_LAYERS]
    text = {**real["text_config"], "num_hidden_layers": _LAYERS, "layer_types": layer_types}
    pictures = {
        "patch_size": real["vision_config"]["patch_size"],
        "size": {"shortest_edge": 256**2, "longest_edge": _LARGEST_SIDE**2},
    }
    return replace(
        tiny,
        config={**tiny.config, **real, "text_config": text, "dtype": "bfloat16"},
        image_processor={**tiny.image_processor, **pictures},
    )


def main() -> None:
    folder, device = Path(sys.argv[1]), sys.argv[2]
    tiny = MODELS["qwen3-5"]
    write_all_but_weights(folder, _real_widths(tiny) if device == "cuda" else tiny)
    factory: Any = AutoModelForImageTextToText
    with torch.device("meta"):
        parameters = factory.from_config(AutoConfig.from_pretrained(folder)).named_parameters()
    sizes = {name: parameter.shape for name, parameter in parameters}
    # Drawn on the host, since the card's memory is being measured meanwhile.
    write_random_files(folder, sizes, torch.bfloat16, "cpu")


if __name__ == "__main__":
    main()
