"""Collectives, traces, replicas and two launchers, with all ranks on one card."""

import json
import os
import secrets
import shutil
import socket
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reference import processes
from reference.files import read_json, write_json
from reference.gpu_check.harness import CheckError, Harness
from reference.product import Product
from reference.shapes import Json

_MODES = ("tensor_parallel", "device_map")
# One element, sizes that no rank count divides, and one that NCCL cuts into chunks.
_SIZES = "4,28,4100,262148,9000004"
_STARTERS = {
    "mpirun": ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"],
    "torchrun": [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"),
        *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
    ],
}


def _collectives(harness: Harness, ranks: int) -> str:
    arguments: list[str | int] = ["bench", "collectives", "--json", "--ranks", ranks]
    arguments += ["--sizes", _SIZES, "--repeats", 2]
    arguments += ["--share-gpu"] if harness.device == "cuda" else []
    process = harness.product.start(arguments, harness.logs / f"collectives-{ranks}")
    # A wrong value makes it fail.
    processes.wait([process], harness.timeout)
    report = json.loads(process.stdout())
    return f"{len(report['results'])} trials right over {report['transport']}"


def _tasks(harness: Harness) -> list[Path]:
    model, paths = harness.models.tiny("qwen3"), []
    for seed in range(4):
        paths.append(harness.scratch / f"scaling-task-{seed}.json")
        task = {"model": str(model), "messages": [{"role": "user", "content": "Name a river."}]}
        settings = {"max_new_tokens": 24, "do_sample": True}
        write_json(paths[-1], {**task, "seed": seed, "generation_config": settings})
    return paths


class _Comparison:
    """Holds what one launcher gives on two ranks, which every other way must give too."""

    def __init__(self, harness: Harness, tasks: Sequence[Path], mode: str) -> None:
        self._harness, self._tasks, self._mode = harness, tasks, mode
        self._product = harness.product_for("reference")
        self._wanted = self._bytes_of("plain", self._product, 2)[0]

    def _bytes_of(self, name: str, product: Product, devices: int) -> tuple[list[object], Json]:
        log, timeout = self._harness.logs / f"scaling-{self._mode}-{name}", self._harness.timeout
        launch = product.run_tasks(self._tasks, 2, self._mode, log, timeout, devices=devices)
        return [(it["result"], it["logits_sha256"]) for it in launch.outcomes], launch.report

    def _same(self, name: str, product: Product, devices: int) -> Json:
        found, report = self._bytes_of(name, product, devices)
        if found != self._wanted or report["restarts"]:
            raise CheckError(f"different results, or a restart ({report['restarts']})")
        return report

    def traced(self) -> str:
        trace = self._harness.out / f"trace-{self._mode}.json"
        self._same("traced", self._product.with_options("--trace", trace), 2)
        exchanges = [it for it in read_json(trace)["traceEvents"] if it.get("cat") == "exchange"]
        if len({it["pid"] for it in exchanges if it["dur"] > 0}) != 2:
            raise CheckError("a rank has no timed exchange")
        return f"same bytes, {len(exchanges)} exchanges timed"

    def replicated(self) -> str:
        report = self._same("replicas", self._product.with_options("--replicas", 2), 4)
        if {task["replica"] for task in report["tasks"]} != {0, 1}:
            raise CheckError("one replica ran every task")
        return "same bytes from both"

    def started_by(self, starter: str) -> str:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
        product = replace(self._product, wrapper=_STARTERS[starter])
        report = self._same(starter, product.with_options("--rendezvous", address), 1)
        return f"same bytes, with rank 1 on {report['ranks'][1]['machine']}"


def run(harness: Harness) -> None:
    for ranks in (2, 3):
        harness.check(f"scaling: collectives, {ranks} ranks", _collectives, harness, ranks)
    os.environ["CRYNUX_LAUNCH_SECRET"] = secrets.token_hex(16)
    tasks = _tasks(harness)
    for mode in _MODES:
        comparison = _Comparison(harness, tasks, mode)
        harness.check(f"scaling: trace, {mode}", comparison.traced)
        harness.check(f"scaling: replicas, {mode}", comparison.replicated)
        for starter, command in _STARTERS.items():
            name = f"scaling: {starter}, {mode}"
            if shutil.which(command[0]):
                harness.check(name, comparison.started_by, starter)
            else:
                harness.fail(name, CheckError(f"there is no {command[0]} on PATH"))
