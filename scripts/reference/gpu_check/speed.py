"""Prefill, decode and start-up on the full shape, each against its target."""

import json
import time
from collections.abc import Callable
from pathlib import Path

from reference import processes
from reference.files import write_json
from reference.gpu_check.harness import CheckError, Harness
from reference.shapes import SHAPES, Json
from reference.tasks import text_of

_START_UP_SECONDS = 10


def workload(harness: Harness, prompt_tokens: int = 512, new_tokens: int = 128) -> list[str]:
    """The options that `bench decode` and the peers share."""
    model = harness.scratch / "speed"
    if not (model / "config.json").exists():
        write_json(model / "config.json", SHAPES[harness.models.shape].config)
    if harness.device == "cpu":
        prompt_tokens, new_tokens = prompt_tokens // 32, min(new_tokens, 32)
    lengths = ["--prompt-tokens", str(prompt_tokens), "--new-tokens", str(new_tokens)]
    return ["--model", str(model), "--dtype", "bfloat16", *lengths]


def _options(harness: Harness, name: str) -> list[str]:
    return {
        "reference": workload(harness),
        "invariant": workload(harness),
        # The context is 8,192 tokens on average.
        "long-context": [*workload(harness, 8192 - 64), "--runs", "1"],
        "batch": [*workload(harness), "--tasks", "16", "--runs", "1"],
        "long-prompt": workload(harness, 4096, 2),
    }[name]


def bench(harness: Harness, name: str) -> Json:
    """Each benchmark runs once, whichever section asks first."""
    measured: dict[str, Json] = harness.figures.setdefault("speed", {})
    if name not in measured:
        numerics = "reference" if name == "reference" else "invariant"
        arguments = ["bench", "decode", *_options(harness, name), "--numerics", numerics, "--json"]
        process = harness.product.start(arguments, harness.logs / f"speed-{name}")
        processes.wait([process], harness.timeout)
        measured[name] = json.loads(process.stdout())
    return measured[name]


def against_target(harness: Harness, is_met: bool, detail: str) -> str:
    if harness.device == "cpu":
        return f"{detail} (a rehearsal, with no target)"
    if not is_met:
        raise CheckError(detail)
    return detail


def rate_of(figures: Json) -> str:
    share, limit = figures["share_of_floor"], figures["floor_tokens_per_s"]
    rate = figures["decode_tokens_per_s"]
    return f"{rate:.1f} tokens/s, {share:.1%} of the bandwidth limit of {limit:.0f}"


def _prefill(figures: Json) -> str:
    share, rate = figures["prefill_share_of_matrix_rate"], figures["matrix_flops_per_s"] / 1e12
    return f"{figures['prefill_ms']:.1f} ms, {share:.1%} of {rate:.0f} TFLOP/s"


def _decode(harness: Harness, name: str, share: float) -> str:
    figures = bench(harness, name)
    return against_target(harness, figures["share_of_floor"] >= share, rate_of(figures))


def _batch(harness: Harness, times: float) -> str:
    figures = bench(harness, "batch")
    ratio = figures["decode_tokens_per_s"] / bench(harness, "invariant")["decode_tokens_per_s"]
    return against_target(harness, ratio >= times, f"{ratio:.2f}x: {rate_of(figures)}")


def _short_prompt(harness: Harness, milliseconds: float) -> str:
    figures = bench(harness, "invariant")
    return against_target(harness, figures["prefill_ms"] <= milliseconds, _prefill(figures))


def _long_prompt(harness: Harness, share: float) -> str:
    figures = bench(harness, "long-prompt")
    is_met = figures["prefill_share_of_matrix_rate"] >= share
    return against_target(harness, is_met, _prefill(figures))


def _start_up(harness: Harness, model: Path, numerics: str) -> str:
    arguments: list[str | int | Path] = ["run", "--model", model, "--prompt", text_of(480)]
    arguments += ["--max-new-tokens", 1, "--numerics", numerics, "--log", "debug"]
    started, answered = time.monotonic(), []
    process = harness.product.start(arguments, harness.logs / f"speed-start-up-{numerics}")

    def watch() -> None:
        if process.stdout():
            answered.append(time.monotonic())

    processes.wait([process], harness.timeout, watch)
    seconds = min(answered, default=time.monotonic()) - started
    harness.figures.setdefault("first_token_s", {})[numerics] = seconds
    return against_target(harness, seconds < _START_UP_SECONDS, f"{seconds:.1f} s")


def _run(harness: Harness, model: Path) -> None:
    def check(name: str, body: Callable[..., str], *arguments: object) -> None:
        harness.check(f"speed: {name}", body, harness, *arguments)

    check("invariant decode at 85% of the bandwidth limit", _decode, "invariant", 0.85)
    check("invariant prefill of 512 tokens in 25 ms", _short_prompt, 25)
    check(
        "invariant decode at 8,192 tokens at 70% of the bandwidth limit",
        _decode,
        "long-context",
        0.7,
    )
    check("invariant, 16 tasks at 9x one", _batch, 9)
    check("invariant prefill of 4,096 tokens at half the matrix rate", _long_prompt, 0.5)
    check("reference decode at 55% of the bandwidth limit", _decode, "reference", 0.55)
    for numerics in ("invariant", "reference"):
        check(f"{numerics} launch to first token in 10 s", _start_up, model, numerics)


def prepare(harness: Harness) -> Callable[[], None]:
    """Puts the whole checkpoint into the page cache, and returns the part that is timed."""
    model = harness.models.whole()
    return lambda: _run(harness, model)
