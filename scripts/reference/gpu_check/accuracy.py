"""`invariant` logits are about as close to float64 as `reference` logits are, or closer."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reference import processes
from reference.files import write_json
from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.models import endless
from reference.shapes import TINY, Json
from reference.tasks import DTYPES, task, text_of

_LIMIT = 1.5
# Two runs that are both wrong could have any ratio, so the error is bounded by itself too.
_LARGEST_RELATIVE_ERROR = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 1e-1}
_NUMERICS = ("invariant", "reference")
_STEPS = 24
# The real shape takes 4 GB of the card a launch.
_LAUNCHES_AT_ONCE = {"real": 2, "families": 6}
# A run takes a launch, so the other families run only in bfloat16.
_IN_EVERY_DTYPE = ("llama-biases", "mistral", "qwen3", "gpt2")


def _launch(harness: Harness, name: str, model: Path, dtype: str, numerics: str) -> list[str]:
    """Returns what tells `reference.float64` of the run."""
    log = harness.logs / f"accuracy-{name}-{dtype}-{numerics}"
    task_file, logits = (harness.scratch / f"{log.name}.{kind}" for kind in ("json", "f32"))
    prompt = text_of(300 if name == "real" else 30)
    write_json(task_file, task(model, dtype, prompt, max_new_tokens=_STEPS))
    product = harness.product_for(numerics).with_options("--logits", logits)
    product.run_tasks([task_file], 1, "device_map", log, harness.timeout)
    return ["--run", str(model), f"{log}-report.json", str(logits)]


def _judge(dtype: str, ours: Json, theirs: Json) -> str:
    ratio = ours["rms"] / theirs["rms"]
    detail = (
        f"{ratio:.2f}x the error of reference (rms {ours['rms']:.2e} against {theirs['rms']:.2e}; "
        f"prefill alone {ours['prefill_rms'] / theirs['prefill_rms']:.2f}x)"
    )
    bound = _LARGEST_RELATIVE_ERROR[dtype] * theirs["logits_rms"]
    if not (ratio <= _LIMIT and theirs["rms"] <= bound and ours["steps"] == _STEPS):
        raise CheckError(detail)
    return detail


def _measure(harness: Harness, group: str, cases: list[tuple[str, Path, str]]) -> None:
    with ThreadPoolExecutor(_LAUNCHES_AT_ONCE[group]) as pool:
        launches = [
            [pool.submit(_launch, harness, *case, numerics) for numerics in _NUMERICS]
            for case in cases
        ]
    finished, runs = [], []
    for (name, _, dtype), pair in zip(cases, launches, strict=True):
        if error := pair[0].exception() or pair[1].exception():
            harness.fail(f"accuracy: {name} in {dtype}", error)
        else:
            finished.append((name, dtype))
            runs += [*pair[0].result(), *pair[1].result()]
    if not finished:
        return
    command = processes.module("reference.float64", "--device", harness.device, *runs)
    output = processes.run(command, harness.logs / f"accuracy-{group}-float64", harness.timeout)
    errors = json.loads(output)
    for (name, dtype), ours, theirs in zip(finished, errors[::2], errors[1::2], strict=True):
        figures = harness.figures.setdefault("accuracy", {})
        figures[f"{name} {dtype}"] = {"invariant": ours, "reference": theirs}
        harness.check(f"accuracy: {name} in {dtype}", _judge, dtype, ours, theirs)


def _real_shape(harness: Harness) -> None:
    model = endless(harness.models.real(), harness.scratch / "accuracy" / "real")
    _measure(harness, "real", [("real", model, dtype) for dtype in ("bfloat16", "float16")])


def _families(harness: Harness) -> None:
    cases = []
    # Token rules leave the raw logits as they are.
    for name in (name for name, shape in TINY.items() if not shape.generation):
        model = endless(harness.models.tiny(name), harness.scratch / "accuracy" / name)
        dtypes = DTYPES if name in _IN_EVERY_DTYPE else ("bfloat16",)
        cases += [(name, model, dtype) for dtype in dtypes]
    _measure(harness, "families", cases)


def run(harness: Harness) -> None:
    with ThreadPoolExecutor() as pool:
        for part in [pool.submit(part, harness) for part in (_real_shape, _families)]:
            part.result()
