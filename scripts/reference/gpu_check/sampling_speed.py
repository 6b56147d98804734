"""What a penalty and sampling cost under `reference`, on one rank of the full shape."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from reference import processes
from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.models import endless
from reference.gpu_check.sampling import with_image
from reference.gpu_check.server import Server, on_ranks, serve
from reference.gpu_check.speed import against_target
from reference.shapes import Json
from reference.tasks import HEARTBEAT, QWEN_DEFAULTS, task, text_of

_PLAIN = "plain greedy"
_SETTINGS: dict[str, Json] = {_PLAIN: {}, "penalised greedy": HEARTBEAT, "sampled": QWEN_DEFAULTS}
_ROUNDS = 3
_SHARE_ON_THE_CARD = 0.85


def _seconds(server: Server, request: Json, new_tokens: int) -> float:
    settings = request["generation_config"] | {"max_new_tokens": new_tokens}
    started = time.monotonic()
    result = json.load(server.post("/v1/tasks", request | {"generation_config": settings}))
    if result["usage"]["completion_tokens"] != new_tokens:
        raise CheckError(f"the task ended early: {result['usage']}")
    return time.monotonic() - started


def _rates(harness: Harness, name: str, model: Path, requests: dict[str, Json]) -> dict[str, float]:
    """Tokens per second, from how much longer a task takes than its first token alone."""
    steps = 256 if harness.device == "cuda" else 64
    rounds: dict[str, list[float]] = {kind: [] for kind in requests}
    options = ["--model", model, "--numerics", "reference", *on_ranks(harness, 1)]
    with serve(harness, f"sampling-speed-{name}", options) as server:
        for request in requests.values():
            _seconds(server, request, 16)
        for _ in range(_ROUNDS):
            for kind, request in requests.items():
                seconds = _seconds(server, request, 1 + steps) - _seconds(server, request, 1)
                rounds[kind].append(steps / seconds)
    harness.figures.setdefault("sampling_tokens_per_s", {})[name] = rounds
    return {kind: statistics.median(rates) for kind, rates in rounds.items()}


def _verdict(harness: Harness, rates: dict[str, float], kind: str, least_share: float) -> str:
    share = rates[kind] / rates[_PLAIN]
    detail = f"{rates[kind]:.1f} tokens/s, {share:.1%} of {_PLAIN}'s {rates[_PLAIN]:.1f}"
    return against_target(harness, share >= least_share, detail)


def _run(harness: Harness, decoder: Path, seeing: Path) -> None:
    def requests(model: Path, length: int) -> dict[str, Json]:
        prompt = text_of(length if harness.device == "cuda" else 8)
        return {kind: task(model, "bfloat16", prompt, 7, **it) for kind, it in _SETTINGS.items()}

    # Both prompts have about 512 tokens.
    with_images = {kind: with_image(it) for kind, it in requests(seeing, 315).items()}
    for place, model, tasks, least_share in (
        ("card", decoder, requests(decoder, 493), _SHARE_ON_THE_CARD),
        ("host", seeing, with_images, 0),
    ):
        rates = _rates(harness, place, model, tasks)
        for kind in list(_SETTINGS)[1:]:
            name = f"sampling-speed: {kind}, with the {place}'s bits"
            harness.check(name, _verdict, harness, rates, kind, least_share)


def prepare(harness: Harness) -> Callable[[], None]:
    """Writes the models, and returns the part that is timed."""
    folder, whole = harness.scratch / "sampling-speed", harness.models.whole()
    maker = ["reference.gpu_check.sampling_models", str(folder / "tower"), "--add-tower-to"]
    processes.run(
        processes.module(*maker, str(whole)), harness.logs / "models-tower", harness.timeout
    )
    decoder, seeing = (
        endless(whole, folder / "decoder"),
        endless(folder / "tower", folder / "seeing"),
    )
    return lambda: _run(harness, decoder, seeing)
