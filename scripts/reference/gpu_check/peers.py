"""Decode speed on the full shape, beside transformers on the same card."""

import json
from collections.abc import Callable
from pathlib import Path

from reference import processes
from reference.gate import Gated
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


def _start(harness: Harness, name: str) -> Gated:
    options: list[str | int | Path] = [*workload(harness), "--device", harness.device]
    command = processes.module("reference.peers", name, *options, "--runs", _RUNS[name])
    return Gated(command, harness.scratch / f"{name}-is-warm", harness.logs / f"peers-{name}")


def _measure(harness: Harness, name: str, peer: Gated) -> str:
    figures = harness.figures["peers"][name] = json.loads(peer.finish(harness.timeout))
    return f"{figures['decode_tokens_per_s']:.1f} tokens/s, prefill {figures['prefill_ms']:.0f} ms"


def _ratio(harness: Harness, numerics: str, peer: str) -> str:
    ours = bench(harness, numerics)
    target = (_ON_AN_H100 if "H100" in ours["device"] else _TARGETS)[numerics, peer]
    rate = ours["decode_tokens_per_s"]
    ratio = rate / harness.figures["peers"][peer]["decode_tokens_per_s"]
    detail = f"{ratio:.2f}x at {rate:.1f} tokens/s, for a target of {target}x"
    return against_target(harness, ratio >= target, detail)


def _run(harness: Harness, peers: dict[str, Gated]) -> None:
    measured = harness.figures.setdefault("peers", {})
    for name, peer in peers.items():
        harness.check(f"peers: {name} transformers", _measure, harness, name, peer)
    for numerics, name in _TARGETS:
        if name in measured:
            harness.check(f"peers: {numerics} over {name}", _ratio, harness, numerics, name)


def prepare(harness: Harness) -> Callable[[], None]:
    """Warms both peers up side by side, and returns the part that is timed."""
    peers = {name: _start(harness, name) for name in _RUNS}
    for peer in peers.values():
        peer.wait_until_warm(2 * harness.timeout)
    return lambda: _run(harness, peers)
