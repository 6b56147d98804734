"""Decode speed on the full shape, beside transformers on the same card."""

import json
import time
from collections.abc import Callable
from pathlib import Path

from reference import processes
from reference.gpu_check.harness import Harness
from reference.gpu_check.speed import against_target, bench, workload

# A stock run takes over ten seconds, a compiled one about one.
_RUNS = {"stock": 1, "compiled": 3}
# How many times faster than a peer each numerics must decode.
_TARGETS = {
    ("reference", "stock"): 8.0,
    ("reference", "compiled"): 1.0,
    ("invariant", "compiled"): 2.0,
}
_ON_AN_H100 = {**_TARGETS, ("invariant", "compiled"): 1.7}


class _Peer:
    """A process that warms up, makes a file, and runs its timings once that file is removed."""

    def __init__(self, harness: Harness, name: str) -> None:
        self.harness, self.name = harness, name
        self.gate = harness.scratch / f"{name}-is-warm"
        options: list[str | int | Path] = [*workload(harness), "--device", harness.device]
        command = processes.module("peers", name, *options, "--runs", _RUNS[name])
        log = harness.logs / f"peers-{name}"
        self.process = processes.Process([*command, "--gate", self.gate], log)

    def wait_until_warm(self) -> None:
        deadline = time.monotonic() + 2 * self.harness.timeout
        while not self.gate.exists() and self.process.child.poll() is None:
            if time.monotonic() > deadline:
                self.process.kill()
            time.sleep(0.05)

    def measure(self) -> str:
        self.gate.unlink(missing_ok=True)
        processes.wait([self.process], self.harness.timeout)
        figures = json.loads(self.process.stdout().splitlines()[-1])
        self.harness.figures["peers"][self.name] = figures
        rate, prefill = figures["decode_tokens_per_s"], figures["prefill_ms"]
        return f"{rate:.1f} tokens/s, prefill {prefill:.0f} ms"


def _ratio(harness: Harness, numerics: str, peer: str) -> str:
    ours = bench(harness, numerics)
    target = (_ON_AN_H100 if "H100" in ours["device"] else _TARGETS)[numerics, peer]
    rate = ours["decode_tokens_per_s"]
    ratio = rate / harness.figures["peers"][peer]["decode_tokens_per_s"]
    detail = f"{ratio:.2f}x at {rate:.1f} tokens/s, for a target of {target}x"
    return against_target(harness, ratio >= target, detail)


def _run(harness: Harness, peers: list[_Peer]) -> None:
    measured = harness.figures.setdefault("peers", {})
    for peer in peers:
        harness.check(f"peers: {peer.name} transformers", peer.measure)
    for numerics, name in _TARGETS:
        if name in measured:
            harness.check(f"peers: {numerics} over {name}", _ratio, harness, numerics, name)


def prepare(harness: Harness) -> Callable[[], None]:
    """Warms both peers up side by side, and returns the part that is timed."""
    peers = [_Peer(harness, name) for name in _RUNS]
    for peer in peers:
        peer.wait_until_warm()
    return lambda: _run(harness, peers)
