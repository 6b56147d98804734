"""A rank is killed or stopped in mid-decode, with graphs on, and the bytes must not change."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from reference import processes
from reference.files import read_json
from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.models import endless
from reference.gpu_check.server import Server, on_ranks, serve
from reference.rank_memory import children_of
from reference.shapes import Json

_MODES = ("tensor-parallel", "device-map")
_NUMERICS = ("reference", "invariant")

# The numerics, the mode and the exchange.
Case = tuple[str, str, str]


@dataclass
class _Fault:
    """Signals the last rank once the answer has begun, and times the silence that follows."""

    process: processes.Process
    sent: signal.Signals
    ranks: list[int] = field(default_factory=list)
    printed: int = 0
    printed_at: float = 0.0
    silence: float = 0.0

    def __call__(self) -> None:
        printed, now = len(self.process.stdout()), time.monotonic()
        if printed == self.printed:
            return
        if self.ranks:
            self.silence = max(self.silence, now - self.printed_at)
        elif printed >= 4:
            self.ranks = sorted(children_of(self.process.child.pid))
            os.kill(self.ranks[-1], self.sent)
        self.printed, self.printed_at = printed, now


def _answer(
    harness: Harness, model: Path, case: Case, sent: signal.Signals | None
) -> tuple[str, Json, _Fault | None]:
    numerics, mode, exchange = case
    log = harness.logs / "-".join(["faults", *case, sent.name if sent else "quiet"])
    arguments: list[str | int | Path] = ["run", "--model", model, "--prompt", "Name a river."]
    # Long enough to be hit, where ranks that take turns on a card are slow at collectives.
    new_tokens = 60 if (harness.device, mode) == ("cuda", "tensor-parallel") else 400
    arguments += ["--ranks", 2, "--mode", mode, "--max-new-tokens", new_tokens]
    arguments += ["--numerics", numerics, "--exchange", exchange]
    arguments += ["--report", f"{log}.json", "--log", "debug", "--step-timeout", 10]
    arguments += ["--share-gpu"] if harness.device == "cuda" else ["--threads", 1]
    # A digest makes the host wait for each step, so the kill goes without and meets a run-ahead.
    arguments += [] if sent == signal.SIGKILL else ["--digest"]
    process = harness.product.start(arguments, log)
    fault = _Fault(process, sent) if sent else None
    processes.wait([process], harness.timeout, fault or (lambda: None))
    return process.stdout(), read_json(Path(f"{log}.json")), fault


def check_recovery(harness: Harness, model: Path, case: Case) -> str:
    text, quiet, _ = _answer(harness, model, case, None)
    silences = []
    for sent in (signal.SIGKILL, signal.SIGSTOP):
        again, report, fault = _answer(harness, model, case, sent)
        if fault is None or not fault.ranks or report["restarts"] != 1:
            raise CheckError(f"{sent.name} caused {report['restarts']} restarts")
        digest = report.get("logits_sha256", quiet["logits_sha256"])
        if (again, digest) != (text, quiet["logits_sha256"]):
            raise CheckError(f"different results after {sent.name}")
        if report["ranks"][0]["pid"] != fault.ranks[0]:
            raise CheckError(f"the survivor of {sent.name} was replaced")
        silences.append(f"{fault.silence:.1f} s after {sent.name}")
    return f"same bytes, same survivor; next new token {' and '.join(silences)}"


def _complete(server: Server) -> tuple[str, Json]:
    request = {"prompt": "Name a river.", "max_tokens": 8, "seed": 1, "logprobs": 2}
    answer = json.load(server.post("/v1/completions", request))
    return answer["system_fingerprint"], answer["choices"][0]


def _check_changed_weights(harness: Harness) -> str:
    """The rank that replaces a killed one must not load other weights than its peer holds."""
    model = endless(harness.models.tiny("qwen3"), harness.scratch / "faults-changed")
    weights = min(model.glob("*.safetensors"))
    other = bytearray(weights.read_bytes())
    # A bit of the fraction, in every dtype.
    start = 8 + int.from_bytes(other[:8], "little") + 2
    other[start::4] = bytes(byte ^ 0x10 for byte in other[start::4])

    with serve(harness, "faults-changed", ["--model", model, *on_ranks(harness, 2)]) as server:
        before = _complete(server)
        weights.unlink()
        weights.write_bytes(other)
        os.kill(max(children_of(server.process.child.pid)), signal.SIGKILL)
        server.process.wait_until(
            lambda: "has changed since the model was opened" in server.process.stderr(),
            harness.timeout,
            "never noticed the change",
        )
        after = _complete(server)
    with serve(harness, "faults-fresh", ["--model", model, *on_ranks(harness, 1)]) as server:
        if after != _complete(server) or after[0] == before[0] or after[1] == before[1]:
            raise CheckError("the answer is not that of the new weights alone")
    return "every rank loads the new ones, under a new fingerprint"


def run(harness: Harness) -> None:
    model = endless(harness.models.tiny("qwen3"), harness.scratch / "faults")
    with ThreadPoolExecutor() as pool:
        pool.submit(harness.check, "faults: replaced weights", _check_changed_weights, harness)
        for numerics, mode in product(_NUMERICS, _MODES):
            name = f"faults: {numerics}, {mode}"
            pool.submit(
                harness.check, name, check_recovery, harness, model, (numerics, mode, "auto")
            )
