"""Times transformers on a model's shape, with random weights and one sequence. Prints JSON.

`stock` is `generate` under the stock worker's settings. `compiled` is the library at its fastest:
default kernels, a static cache, and a bare loop over a compiled step that never waits for a token.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import StaticCache

from reference.checkpoint import build_model
from reference.gate import wait_at
from reference.stock import apply_stock_settings

# After the prefill, a compiled step runs once plainly, is recorded, and is then replayed.
_WARM_UP_TOKENS = {"stock": 2, "compiled": 4}

# Generates so many tokens, and calls back once the prompt has run.
Generate = Callable[[int, Callable[[], None]], torch.Tensor]


def _stock(model: Any, prompt: torch.Tensor) -> Generate:
    model.generation_config.eos_token_id = None

    def generate(new_tokens: int, prefilled: Callable[[], None]) -> torch.Tensor:
        def observe(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if tokens.shape == prompt.shape:
                prefilled()
            return scores

        tokens: torch.Tensor = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=new_tokens,
            do_sample=False,
            logits_processor=[observe],
        )
        return tokens[:, prompt.shape[1] :]

    return generate


def _compiled(model: Any, prompt: torch.Tensor, most_new_tokens: int) -> Generate:
    length = prompt.shape[1]
    cache: Any = StaticCache(config=model.config, max_cache_len=length + most_new_tokens)
    positions = torch.arange(length + most_new_tokens, device=prompt.device)[None]

    def step(tokens: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = model(
            tokens, position_ids=position_ids, past_key_values=cache, logits_to_keep=1
        ).logits
        return logits.argmax(-1)

    compiled_step = torch.compile(step, mode="reduce-overhead", dynamic=False)

    def generate(new_tokens: int, prefilled: Callable[[], None]) -> torch.Tensor:
        cache.reset()
        tokens = [step(prompt, positions[:, :length])]
        prefilled()
        position = torch.full_like(tokens[0], length)
        for _ in range(new_tokens - 1):
            # A graph's next replay overwrites its output.
            tokens.append(compiled_step(tokens[-1], position).clone())
            position = position + 1
        return torch.cat(tokens, dim=1)

    return generate


def _time(generate: Generate, new_tokens: int, device: str) -> tuple[float, float]:
    """Seconds of prefill and of decoding."""
    marks: list[float] = []

    def mark() -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    mark()
    tokens = generate(new_tokens, mark)
    mark()
    if tokens.shape[1] != new_tokens:
        raise ValueError(f"generated {tokens.shape[1]} tokens instead of {new_tokens}")
    start, prefilled, end = marks
    return prefilled - start, end - prefilled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["stock", "compiled"])
    parser.add_argument("--model", type=Path, required=True, help="a folder with a config.json")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=3, help="the best one counts")
    parser.add_argument("--gate", type=Path, help="made once warm; timing waits for its removal")
    args = parser.parse_args()

    if args.peer == "stock":
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        apply_stock_settings()
    torch.manual_seed(0)
    model = build_model(args.model, args.device, getattr(torch, args.dtype))
    prompt = torch.randint(model.config.vocab_size, (1, args.prompt_tokens), device=args.device)
    with torch.no_grad():
        stock = args.peer == "stock"
        generate = _stock(model, prompt) if stock else _compiled(model, prompt, args.new_tokens)
        warm_up = _time(generate, min(_WARM_UP_TOKENS[args.peer], args.new_tokens), args.device)
        if args.gate:
            wait_at(args.gate)
        runs = [_time(generate, args.new_tokens, args.device) for _ in range(args.runs)]
    figures = {
        "peer": args.peer,
        "decode_tokens_per_s": (args.new_tokens - 1) / min(decode for _, decode in runs),
        "prefill_ms": 1000 * min(prefill for prefill, _ in runs),
        "warm_up_s": sum(warm_up),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
