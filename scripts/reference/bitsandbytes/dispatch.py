"""Prints which kernel bitsandbytes chooses for many cards and shapes. It needs no card.

The first line has numbers of rows. Each further one has an architecture, its multiprocessors, a
matrix's outputs and inputs and a dtype, and then for each number of rows F (fused) or D.
"""

import importlib
import random
import sys
import warnings
from types import SimpleNamespace
from typing import Any

import torch

from reference.bitsandbytes.library import library_folder

_CARDS = {80: (108, 56), 86: (82, 84, 28), 89: (128, 142, 58), 90: (132, 114), 120: (170, 188, 36)}
_LIMITS = (10, 12, 16, 23, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 1536)
_ROWS = [*range(1, 10), *(limit + past for limit in _LIMITS for past in (0, 1))]


def _shapes(multiprocessors: int) -> list[tuple[int, int]]:
    """Widths on both sides of each share of the card, with depths on both sides of each ratio."""
    shares = (1 / 8, 1 / 4, 1 / 3, 1 / 2, 3 / 5, 3 / 4, 4 / 5, 1, 2, 3)
    edges = [36, 48, 64, 128, 200, *(int(share * multiprocessors) for share in shares)]
    draw = random.Random(multiprocessors)
    shapes = [(1, 2048), (48, 5120), (1152, 4304)]
    for n in [64 * (edge + step) for edge in edges for step in (-1, 0, 1)]:
        depths = [n // 128 * 64, n // 128 * 64 + 64, n - 64, n, n + 64, 2 * n, 2 * n + 64]
        depths += [3 * n - 64, 3 * n, 320, 384, 64 * draw.randint(1, 16), 64 * draw.randint(1, 400)]
        shapes += [(n, k) for k in depths if k] + [(n - draw.randrange(64), depths[-1])]
    return shapes


def _chooser(card: list[int]) -> Any:
    """The package's function for a card's matmul, with its two ways replaced by their letters."""
    sys.path.append(library_folder())
    kernels: Any = importlib.import_module("bitsandbytes._ops")
    registered = {}
    kernels.register_kernel = lambda name, *_: lambda kernel: registered.update({name: kernel})
    cuda: Any = importlib.import_module("bitsandbytes.backends.cuda.ops")
    cuda._gpu_dispatch_props = lambda _: card
    cuda._gemm_4bit_use_custom_fn = cuda._gemm_4bit_use_custom_cuda.__wrapped__
    cuda._gemm_4bit_kernel_impl = lambda *_, **__: "F"
    cuda._dequant_linear_fallback = lambda *_, **__: "D"
    return registered["bitsandbytes::gemm_4bit"]


def _input(rows: int, depth: int, dtype: torch.dtype) -> SimpleNamespace:
    device = SimpleNamespace(index=0)
    return SimpleNamespace(shape=[depth], numel=lambda: rows * depth, dtype=dtype, device=device)


def main() -> None:
    warnings.simplefilter("ignore")
    card: list[int] = []
    choose = _chooser(card)
    print(*_ROWS)
    for architecture, sizes in _CARDS.items():
        for multiprocessors in sizes:
            card[:] = multiprocessors, *divmod(architecture, 10)
            for n, k in _shapes(multiprocessors):
                for name in ("bfloat16", "float32" if n % 128 else "float16"):
                    inputs = [_input(rows, k, getattr(torch, name)) for rows in _ROWS]
                    letters = "".join(choose(it, None, (n, k), None, 64, "nf4") for it in inputs)
                    print(architecture, multiprocessors, n, k, name, letters)


if __name__ == "__main__":
    main()
