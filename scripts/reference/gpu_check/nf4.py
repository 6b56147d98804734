"""Quantised tasks beside transformers with bitsandbytes.

`--only` picks among `tiny`, `qwen3-8b`, `qwen3.5-27b`, `int8` and `speed`.
"""

import hashlib
import re
import struct
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from reference.bitsandbytes.cases import (
    EIGHT_BIT,
    FOUR_BIT,
    REAL_INPUTS,
    quantized_task,
    write_model_tasks,
)
from reference.bitsandbytes.expected import expected_outcomes
from reference.files import read_json
from reference.gpu_check.harness import CheckError, Harness, Outcomes, compare_outcomes
from reference.gpu_check.models import endless
from reference.gpu_check.server import serve
from reference.gpu_check.speed import against_target
from reference.shapes import Json
from reference.tasks import HEARTBEAT, text_of, write_tasks

_TARGET = 8.0
# What the chat template adds to a prompt.
_TEMPLATE_TOKENS = 19
_TIMED_RUNS = 3
_SETS = ("tiny", "qwen3-8b", "qwen3.5-27b", "int8")


def _transformers(harness: Harness, name: str, tasks: list[Path]) -> list[Json]:
    log = harness.logs / f"nf4-{name}-transformers"
    return expected_outcomes(tasks, harness.device, log, harness.timeout)


def _locate_difference(harness: Harness, name: str, ranks: int, expected: Json) -> str:
    """Runs one task again, with its logits and the checksums of its quantised matrices."""
    log, file = harness.logs / f"nf4-{name}-again", harness.scratch / f"nf4-{name}.logits"
    product = harness.product_for("reference").with_options("--logits", file, "--log", "debug")
    product.run_tasks([Path(expected["task"])], ranks, "device_map", log, harness.timeout)
    pattern = r"a matrix of (\d+) x (\d+), whose checksum is (-?\d+)"
    ours = [tuple(map(int, it)) for it in re.findall(pattern, Path(f"{log}.err").read_text())]
    wrong = Counter(map(tuple, expected["checksums"])) - Counter(ours)
    if wrong or len(ours) != len(expected["checksums"]):
        shapes = ", ".join(sorted({f"{outputs} x {inputs}" for outputs, inputs, _ in wrong}))
        counts = (
            f"we have {len(ours)} matrices, and {wrong.total()} of {len(expected['checksums'])}"
        )
        return f"the quantised bytes differ: {counts} are not among them ({shapes})"
    logits, steps = file.read_bytes(), expected["steps"]
    size = len(logits) // len(steps)
    for index, step in enumerate(steps):
        own = logits[index * size : (index + 1) * size]
        if hashlib.sha256(own).hexdigest() != step["sha256"]:
            where = f"step {index} (0 is the prefill, of {expected['prompt_tokens']} tokens a row)"
            values = f"ours begin {struct.unpack('<4f', own[:16])}, and theirs {step['first']}"
            return (
                f"the quantised bytes are equal, and the logits first differ at {where}: {values}"
            )
    return "run alone, it has equal quantised bytes and logits"


def _compare(harness: Harness, name: str, ranks: int, ours: Outcomes, theirs: Outcomes) -> str:
    actual, expected = ours.result(), theirs.result()
    try:
        return compare_outcomes(actual, expected)
    except CheckError as error:
        pairs = list(zip(actual, expected, strict=True))
        differing = [it for own, it in pairs if own["logits_sha256"] != it["logits_sha256"]]
        first = (differing or expected)[0]
        task = Path(first["task"])
        cause = _locate_difference(harness, f"{name}-{ranks}", ranks, first)
        raise CheckError(f"{error}\nIn {task.parent.name}/{task.stem}, {cause}") from None


def _tasks(harness: Harness, name: str) -> list[Path]:
    """The sets run in processes of their own, so that a failure in one hides nothing else."""

    def tiny(is_int8: bool) -> list[Path]:
        listed = read_json(harness.models.with_tasks("bitsandbytes") / "tasks.json")
        tasks = [Path(task) for of_model in listed.values() for task in of_model]
        return [task for task in tasks if task.name.startswith("int8") == is_int8]

    def real(label: str, model: Path, settings: list[str]) -> list[Path]:
        # The tiny model of a rehearsal has a short context.
        skipped = "prompt-600" if harness.device == "cpu" else None
        inputs = {key: value for key, value in REAL_INPUTS.items() if key != skipped}
        return write_model_tasks(harness.scratch / f"{name}-{label}", model, settings, inputs)

    if name == "tiny":
        return tiny(is_int8=False)
    if name == "qwen3-8b":
        return real("layers", harness.models.real(), list(FOUR_BIT))
    if name == "qwen3.5-27b":
        return real("layers", harness.models.hybrid(), list(FOUR_BIT)[:2])
    dense = real("qwen3-8b", harness.models.real(), list(EIGHT_BIT)[:3])
    return dense + real("qwen3.5-27b", harness.models.hybrid(), ["int8"]) + tiny(is_int8=True)


def _check_bits(harness: Harness, name: str) -> None:
    tasks = _tasks(harness, name)
    ours = {n: harness.start_launch(f"nf4-{name}-{n}", tasks, n, "device_map") for n in (1, 2)}
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(_transformers, harness, name, tasks)
    for ranks, label in ((1, "1 rank"), (2, "2-stage device map")):
        arguments = harness, name, ranks, ours[ranks], theirs
        harness.check(f"nf4: bits, {name}, {label}", _compare, *arguments)


def _time_ours(harness: Harness, model: Path, tasks: list[Path]) -> list[float]:
    """The least seconds that a warm server takes over each task."""
    with serve(
        harness, "nf4-serve", ["--model", model, "--context", 1024, "--numerics", "reference"]
    ) as server:

        def seconds(task: Json) -> float:
            started = time.perf_counter()
            server.post("/v1/tasks", task).read()
            return time.perf_counter() - started

        return [min(seconds(read_json(task)) for _ in range(_TIMED_RUNS)) for task in tasks]


def _compare_speed(harness: Harness, model: Path, tasks: list[Path], theirs: list[Json]) -> str:
    """`tasks` generate one token and many, so that their difference is the time to decode."""
    steps = theirs[1]["completion_tokens"] - 1
    times = {"ours": _time_ours(harness, model, tasks), "stock": [it["seconds"] for it in theirs]}
    figures = harness.figures["nf4"] = {
        side: {"prefill_s": one, "task_s": many, "decode_tokens_per_s": steps / (many - one)}
        for side, (one, many) in times.items()
    }
    ours, stock = (figures[side]["decode_tokens_per_s"] for side in times)
    (our_prefill, our_task), (prefill, task) = times.values()
    detail = (
        f"{theirs[1]['prompt_tokens']} + {steps + 1} tokens in {our_task:.2f} s against "
        f"{task:.2f} s, {task / our_task:.1f}x; decoding {ours:.1f} tokens/s against {stock:.1f}, "
        f"{ours / stock:.1f}x; first token in {our_prefill:.3f} s against {prefill:.3f} s"
    )
    return against_target(harness, min(task / our_task, ours / stock) >= _TARGET, detail)


def _prepare_speed(harness: Harness) -> Callable[[], None]:
    """Makes the model and gets our digest. What is returned needs a quiet card."""
    model = endless(harness.models.whole(), harness.scratch / "nf4-whole")
    prompt_tokens, new_tokens = (512, 128) if harness.device == "cuda" else (64, 32)
    prompt = text_of(prompt_tokens - _TEMPLATE_TOKENS)
    lengths = {"warm-up": 3, "one": 1, "many": new_tokens}
    contents = {
        name: quantized_task(model, "heartbeat", prompt, HEARTBEAT | {"max_new_tokens": length})
        for name, length in lengths.items()
    }
    tasks = write_tasks(harness.scratch / "nf4-speed", contents)
    ours = harness.start_launch("nf4-whole", tasks[2:], 1, "device_map")

    def timed() -> None:
        _, one, many = _transformers(harness, "speed", tasks)
        theirs: Outcomes = Future()
        theirs.set_result([many])
        harness.check("nf4: bits, the timed task", _compare, harness, "whole", 1, ours, theirs)
        harness.check("nf4: speed", _compare_speed, harness, model, tasks[1:], [one, many])

    return timed


def run(harness: Harness) -> None:
    with ThreadPoolExecutor(len(_SETS) + 1 if harness.device == "cuda" else 1) as pool:
        checks = {it: pool.submit(_check_bits, harness, it) for it in _SETS if harness.wants(it)}
        timed = pool.submit(_prepare_speed, harness) if harness.wants("speed") else None
    for name, check in checks.items():
        if error := check.exception():
            harness.fail(f"nf4: bits, {name}", error)
    harness.wait_for_jobs()
    if timed:
        timed.result()()
