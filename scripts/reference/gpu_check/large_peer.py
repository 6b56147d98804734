"""Times `generate` under the stock worker's settings on several shapes, with random weights.

Each model's folder gets a `stock.json`. One that fails leaves a traceback, and the rest go on.
"""

import argparse
import gc
import os
import time
import traceback
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from reference.files import write_json
from reference.shapes import PAD, Json
from reference.stock import apply_stock_settings

_WARM_UP_TOKENS = 3


def _build(folder: Path, device: str) -> Any:
    config = AutoConfig.from_pretrained(folder)
    sees = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    factory: Any = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    with torch.device(device):
        model = factory.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None
    return model


def _time(model: Any, prompt: torch.Tensor, new_tokens: int) -> Json:
    """Launches block, so the host's clock is the card's."""
    marks = [time.perf_counter()]

    def mark(_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        marks.append(time.perf_counter())
        return scores

    model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=new_tokens,
        do_sample=False,
        logits_processor=[mark],
    )
    start, *tokens = marks
    if len(tokens) != new_tokens:
        raise ValueError(f"generated {len(tokens)} tokens instead of {new_tokens}")
    return {
        "decode_tokens_per_s": (new_tokens - 1) / (tokens[-1] - tokens[0]),
        "prefill_ms": 1000 * (tokens[0] - start),
    }


def _measure(folder: Path, args: argparse.Namespace) -> Json:
    torch.manual_seed(0)
    model = _build(folder, args.device)
    # No shape has an image token among these.
    prompt = torch.randint(PAD, (1, args.prompt_tokens), device=args.device)
    _time(model, prompt, _WARM_UP_TOKENS)
    return _time(model, prompt, args.new_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="folders with a config.json")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--prompt-tokens", type=int, required=True)
    parser.add_argument("--new-tokens", type=int, required=True)
    args = parser.parse_args()

    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    apply_stock_settings()
    for folder in args.models:
        try:
            write_json(folder / "stock.json", _measure(folder, args))
        except Exception:
            traceback.print_exc()
        # No two of them fit on a card of 80 GB.
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
