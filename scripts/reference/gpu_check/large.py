"""Decode speed with experts, linear attention and a vision model, beside stock's transformers.

Both sides draw their weights on the card, and take turns on it. Nothing is written to disk.
"""

import json
from pathlib import Path

from reference import processes
from reference.files import read_json, write_json
from reference.gpu_check.harness import Harness
from reference.gpu_check.large_shapes import CONFIGS
from reference.gpu_check.speed import against_target
from reference.shapes import Json

# How many times faster than transformers each numerics must decode.
_TARGET = 8.0
_NUMERICS = ("reference", "invariant")
# The stock settings give a few tokens a second, so the answer is short.
_TOKENS = {"cuda": (512, 64), "cpu": (16, 8)}


def _lengths(harness: Harness) -> processes.Command:
    prompt, new = _TOKENS[harness.device]
    return ["--prompt-tokens", prompt, "--new-tokens", new]


def _figures(harness: Harness, model: Path) -> Json:
    figures: Json = harness.figures.setdefault("large", {}).setdefault(model.name, {})
    return figures


def _keep(harness: Harness, model: Path, side: str, figures: Json) -> str:
    _figures(harness, model)[side] = figures
    return f"{figures['decode_tokens_per_s']:.1f} tokens/s, prefill {figures['prefill_ms']:.0f} ms"


def _ours(harness: Harness, model: Path, numerics: str) -> str:
    arguments: list[str | int | Path] = ["bench", "decode", "--model", model, "--json"]
    arguments += ["--dtype", "bfloat16", "--ranks", 1]
    process = harness.product.start(
        [*arguments, *_lengths(harness), "--numerics", numerics],
        harness.logs / f"large-{model.name}-{numerics}",
    )
    processes.wait([process], harness.timeout)
    return _keep(harness, model, numerics, json.loads(process.stdout()))


def _stock(harness: Harness, models: list[Path]) -> None:
    """One process takes them all, since importing transformers costs as much as timing one."""
    options = [*_lengths(harness), "--device", harness.device]
    command = processes.module("reference.gpu_check.large_peer", *options, *models)
    process = processes.Process(command, harness.logs / "large-stock")
    try:
        processes.wait([process], len(models) * harness.timeout)
        failure = process.error("gave no figures")
    except processes.ProcessError as error:
        failure = error
    for model in models:
        name, file = f"large: {model.name}, stock transformers", model / "stock.json"
        if file.exists():
            harness.check(name, _keep, harness, model, "stock", read_json(file))
        else:
            harness.fail(name, failure)


def _ratio(harness: Harness, model: Path, numerics: str) -> str:
    figures = _figures(harness, model)
    ratio = figures[numerics]["decode_tokens_per_s"] / figures["stock"]["decode_tokens_per_s"]
    return against_target(harness, ratio >= _TARGET, f"{ratio:.2f}x, for a target of {_TARGET}x")


def run(harness: Harness) -> None:
    models = [harness.scratch / "large" / name for name in CONFIGS if harness.wants(name)]
    for model in models:
        write_json(model / "config.json", CONFIGS[model.name][harness.device])
        for numerics in _NUMERICS:
            harness.check(f"large: {model.name}, {numerics}", _ours, harness, model, numerics)

    # The peer takes the most time, which is wasted on a shape that we could not run.
    if timed := [model for model in models if _figures(harness, model)]:
        _stock(harness, timed)
    for model in timed:
        for numerics in _NUMERICS:
            if {numerics, "stock"} <= _figures(harness, model).keys():
                name = f"large: {model.name}, {numerics} over stock"
                harness.check(name, _ratio, harness, model, numerics)
