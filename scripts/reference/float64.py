"""Prints how far the logits of `run --logits` are from transformers in float64, as a JSON list.

The float64 model has the run's weights, rounded to the run's dtype, and is fed the run's tokens.
Its rotary frequencies are the float32 values that every implementation starts from.
"""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from reference.files import read_json
from reference.shapes import Json


def _widened(argument: object) -> object:
    return torch.float64 if argument is torch.float32 else argument


class _OnlyFloat64(TorchFunctionMode):
    """transformers casts to float32 in RMSNorm and RoPE. Here those casts go to float64."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Any:
        call: Any = torch.Tensor.double if func is torch.Tensor.float else func
        named = {name: _widened(value) for name, value in (kwargs or {}).items()}
        result = call(*map(_widened, args), **named)
        is_real = isinstance(result, torch.Tensor) and result.is_floating_point()
        if is_real and result.dtype != torch.float64:
            raise TypeError(f"{func} gave {result.dtype}")
        return result


def _root_mean_square(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())


def _errors(model: Any, report: Json, logits: Path) -> Json:
    rows = report["completion_ids"]
    fed = torch.tensor([report["prompt_ids"] + row[:-1] for row in rows], device=model.device)
    with torch.no_grad(), _OnlyFloat64():
        exact = model(fed, use_cache=False, logits_to_keep=len(rows[0])).logits
    exact = exact.transpose(0, 1).cpu()
    actual = torch.frombuffer(bytearray(logits.read_bytes()), dtype=torch.float32)
    error = actual.view(exact.shape) - exact
    return {
        "steps": len(error),
        "rms": _root_mean_square(error),
        "prefill_rms": _root_mean_square(error[0]),
        "largest": float(error.abs().max()),
        "logits_rms": _root_mean_square(exact),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--run", nargs=3, action="append", required=True, metavar=("MODEL", "REPORT", "LOGITS")
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()

    torch.set_num_threads(1)
    model: Any = None
    loaded, results = None, []
    for name, report_file, logits in args.run:
        report = read_json(Path(report_file))
        if loaded != (name, report["dtype"]):
            loaded = (name, report["dtype"])
            model = AutoModelForCausalLM.from_pretrained(name, dtype=report["dtype"])
            model = model.to(args.device).double()
        results.append(_errors(model, report, Path(logits)))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
