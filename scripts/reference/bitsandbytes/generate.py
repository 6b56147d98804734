"""Runs quantised tasks through transformers and bitsandbytes, and prints their outcomes as JSON.

Beside what `reference.generate` gives, an outcome has what locates a difference, and its time.
"""

import argparse
import hashlib
import json
import logging
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from reference.files import read_json
from reference.generate import Reference
from reference.releases import V3_8
from reference.shapes import Json
from reference.stock import apply_stock_settings


def _packed_parts(parameter: Any) -> list[torch.Tensor]:
    """Empty for a parameter that is not quantised."""
    if state := getattr(parameter, "quant_state", None):
        return [parameter.data, state.absmax, *([state.state2.absmax] if state.nested else [])]
    return [parameter.data, parameter.SCB] if hasattr(parameter, "SCB") else []


def _checksum(parts: list[torch.Tensor]) -> int:
    """The sum of their 32-bit words, as a rank logs it."""
    flat = [part.flatten().view(torch.uint8) for part in parts]
    padded = [torch.nn.functional.pad(part, (0, -len(part) % 4)) for part in flat]
    return sum(int(part.view(torch.int32).sum()) for part in padded)


class QuantizedReference(Reference):
    def __init__(self, task: Json, device: str) -> None:
        library: Any = transformers
        if library.__version__ != V3_8.transformers:
            raise ImportError(f"{V3_8} cannot be judged by {library.__version__}")
        model, dtype = task["model"], task["dtype"]
        self.key, self.release, self.tensor_parallel = (model, dtype, V3_8), V3_8, False
        self.tokenizer = library.AutoTokenizer.from_pretrained(model)
        config = AutoConfig.from_pretrained(model)
        sees = type(config) in library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        loader: Any = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        # This default is the stock worker's. The library's own is always float32.
        default = {"bnb_4bit_compute_dtype": config.dtype if dtype == "auto" else dtype}
        settings = default | task["quantization_config"]["quant_kwargs"]
        self.model = loader.from_pretrained(
            model,
            dtype=dtype,
            device_map={"": device},
            quantization_config=library.BitsAndBytesConfig(**settings),
        )
        for module in self.model.modules():
            # Some processors would get a kernel that rounds differently, and that we never call.
            module.support_avx512bf16_for_cpu = False
        self._details: Json = {"weight_bytes": 0, "checksums": []}
        for parameter in self.model.parameters():
            if parts := _packed_parts(parameter):
                shape = getattr(parameter, "quant_state", parameter).shape
                self._details["checksums"].append([*shape, _checksum(parts)])
            else:
                # The alignment of weights mapped from a file moves float32 bits.
                parameter.data = parameter.data.clone()
                parts = [parameter]
            self._details["weight_bytes"] += sum(part.nbytes for part in parts)

    def run(self, task: Json) -> Json:
        self._started = time.perf_counter()
        return super().run(task) | self._details

    def _digest(self, steps: tuple[torch.Tensor, ...]) -> str:
        self._details["seconds"] = time.perf_counter() - self._started
        logits = [step.float().cpu().numpy() for step in steps]
        self._details["steps"] = [
            {"sha256": hashlib.sha256(step.tobytes()).hexdigest(), "first": step[0, :4].tolist()}
            for step in logits
        ]
        return super()._digest(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    args = parser.parse_args()
    apply_stock_settings()
    torch.set_num_threads(1)
    # It warns of a cast in every 8-bit matmul.
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)

    loaded: dict[str, QuantizedReference] = {}
    outcomes = []
    for path in args.tasks:
        task = read_json(path)
        key = json.dumps([task[name] for name in ("model", "dtype", "quantization_config")])
        if key not in loaded:
            loaded.clear()
            loaded[key] = QuantizedReference(task, args.device)
        outcomes.append({"task": str(path), **loaded[key].run(task)})
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
