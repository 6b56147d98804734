"""A launch of the `caching` section, and the evidence of what happened in it."""

import os
import re
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from reference.files import read_json
from reference.gpu_check.harness import CheckError, Harness
from reference.processes import Command, Process
from reference.rank_memory import children_of
from reference.shapes import Json

_KILL_ATTEMPTS = 3


@dataclass(frozen=True)
class Split:
    ranks: int
    mode: str


ONE_RANK = Split(1, "device_map")
TENSOR_PARALLEL = Split(3, "tensor_parallel")
STAGES = Split(3, "device_map")


@dataclass(frozen=True)
class Observed:
    outcomes: list[Json]
    restarts: int
    # How many different tasks were preempted.
    preempted: int
    # The decode steps that the first rank finished before any restart.
    decode_steps: int

    @property
    def hits(self) -> list[int]:
        return [outcome["cached_tokens"] for outcome in self.outcomes]


@dataclass
class _Kill:
    """Kills the last rank once the trace has so many decode steps of all ranks together."""

    trace: Path
    steps: int
    is_done: bool = False

    def __call__(self, process: Process) -> None:
        if self.is_done or not self.trace.exists():
            return
        is_due = self.trace.read_bytes().count(b'"name":"decode"') >= self.steps
        if is_due and (ranks := children_of(process.child.pid)):
            os.kill(max(ranks), signal.SIGKILL)
            self.is_done = True


def _decode_steps(trace: Path) -> int:
    events = read_json(trace)["traceEvents"]
    steps = [event for event in events if event["name"] == "decode" and event["pid"] == 1]
    by_generation = Counter(step["args"]["generation"] for step in steps)
    return by_generation[min(by_generation, default=0)]


def launch(
    harness: Harness,
    name: str,
    tasks: list[Path],
    split: Split,
    options: Command,
    kill_after: int | None = None,
) -> Observed:
    log = harness.logs / f"caching-{name}"
    # A trace of several ranks is large, so it stays out of the logs.
    trace = harness.scratch / f"caching-{name}-trace.json"
    trace.unlink(missing_ok=True)
    product = harness.product_for("invariant")
    product = product.with_options("--log", "debug", "--trace", trace, *options)
    kill = _Kill(trace, (kill_after or 0) * split.ranks, is_done=kill_after is None)
    ran = product.run_tasks(tasks, split.ranks, split.mode, log, harness.timeout, meanwhile=kill)
    restarts = ran.report["restarts"]
    if restarts > (kill_after is not None):
        raise CheckError(f"{name} took {restarts} restarts")
    stderr = Path(f"{log}.err").read_text(encoding="utf-8", errors="replace")
    preempted = {
        task
        for line in stderr.splitlines()
        if "preempted, since" in line
        for task in re.findall(r"task\D*(\d+)", line)
    }
    return Observed(ran.outcomes, restarts, len(preempted), _decode_steps(trace))


def launch_and_kill(
    harness: Harness, name: str, tasks: list[Path], split: Split, options: Command, steps: range
) -> Observed:
    """Kills a rank within these decode steps. A launch that outruns the signal is repeated."""
    for _ in range(_KILL_ATTEMPTS):
        observed = launch(harness, name, tasks, split, options, steps.start)
        if observed.restarts == 1 and observed.decode_steps < steps.stop:
            return observed
    raise CheckError(f"{_KILL_ATTEMPTS} kills all came after decode step {steps.stop}")
