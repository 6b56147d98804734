"""The rate at which `serve` streams an answer, against `bench decode` on the same model."""

import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from reference import processes
from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.models import endless
from reference.gpu_check.server import Server, serve
from reference.gpu_check.speed import against_target
from reference.processes import Command
from reference.tasks import text_of

_PROMPT_TOKENS, _NEW_TOKENS = 512, 128
# Each round times both, so that a machine whose speed drifts treats them alike.
_ROUNDS, _RUNS = 3, 3
_TARGET = 0.97


def _options(model: Path) -> Command:
    return ["--model", model, "--ranks", 1, "--numerics", "invariant", "--context", 1024]


def _bench_rate(harness: Harness, model: Path) -> float:
    workload = ["--prompt-tokens", _PROMPT_TOKENS, "--new-tokens", _NEW_TOKENS, "--runs", _RUNS]
    arguments = ["bench", "decode", *_options(model), *map(str, workload), "--json"]
    process = harness.product.start(arguments, harness.logs / "http-bench")
    processes.wait([process], harness.timeout)
    return float(json.loads(process.stdout())["decode_tokens_per_s"])


def _streamed_rate(server: Server, model: Path) -> float:
    """Tokens a second from the first text to the last, as `bench decode` leaves out the prefill."""
    request = {
        "model": str(model),
        "prompt": text_of(_PROMPT_TOKENS),
        "max_tokens": _NEW_TOKENS,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    response = server.post("/v1/completions", request)
    lines = [(time.monotonic(), line) for line in response if line.startswith(b"data: {")]
    chunks = [(at, json.loads(line.removeprefix(b"data: "))) for at, line in lines]
    if chunks[-1][1].get("usage", {}).get("completion_tokens") != _NEW_TOKENS:
        raise CheckError(f"the stream did not end with {_NEW_TOKENS} tokens: {chunks[-1][1]}")

    texts = [(at, each["text"]) for at, chunk in chunks for each in chunk["choices"]]
    (start, first), *_, (end, _) = [(at, text) for at, text in texts if text]
    # A token is a word such as " w300", or a byte. The first text may have waited for several.
    untimed = len(re.sub(r" w\d+|\ufffd", "w", first).encode())
    return (_NEW_TOKENS - untimed) / (end - start)


def _compare(harness: Harness, model: Path) -> str:
    benched, streamed = [], []
    for _ in range(_ROUNDS):
        benched.append(_bench_rate(harness, model))
        with serve(harness, "http-serve", _options(model)) as server:
            _streamed_rate(server, model)
            streamed.append(median(_streamed_rate(server, model) for _ in range(_RUNS)))
    harness.figures["http"] = {"bench_tokens_per_s": benched, "streamed_tokens_per_s": streamed}
    share = median(streamed) / median(benched)
    detail = f"{median(streamed):.1f} tokens/s, {share:.1%} of {median(benched):.1f}"
    return against_target(harness, share >= _TARGET, detail)


def prepare(harness: Harness) -> Callable[[], None]:
    """Makes the model, and returns the part that is timed."""
    # A step of the usual tiny stand-in is too short for a share of it to mean anything.
    weights = harness.models.small() if harness.device == "cpu" else harness.models.whole()
    model = endless(weights, harness.scratch / "http")
    name = f"http: streaming at {_TARGET:.0%} of bench decode"
    return lambda: harness.check(name, _compare, harness, model)
