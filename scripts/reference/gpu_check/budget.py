"""The memory budget is true: on a card with 24 GiB free, a plan fills up and takes what it said."""

import json
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from reference import processes
from reference.files import read_json, write_json
from reference.gpu_check.budget_load import Load
from reference.gpu_check.harness import CheckError, Harness
from reference.gpu_check.models import endless
from reference.gpu_check.server import Server, serve
from reference.processes import Process
from reference.rank_memory import RankMemory
from reference.shapes import Json

_GIB = 1 << 30
_FREE = 24 * _GIB
_LEAST_RATIO = 0.9
# On a card this is more than fits. The CPU only rehearses.
_DENSE_POSITIONS = {"cuda": 1 << 20, "cpu": 1024}
# Attention over all that fits in FP8 would take minutes, so many shorter prompts fill this cache.
_QUANTIZED_CONTEXT = {"cuda": 32_768, "cpu": 1024}
_QUANTIZED_LAYERS = 12


@contextmanager
def _ballast(harness: Harness) -> Iterator[Process | None]:
    if harness.device == "cpu":
        yield None
        return
    command = processes.module("reference.gpu_check.ballast", _FREE)
    process = Process(command, harness.logs / "budget-ballast")
    try:
        yield process
    finally:
        process.kill()


def _readings(ballast: Process) -> list[int]:
    """The last line may be unfinished."""
    return [int(line) for line in ballast.stdout().split("\n")[:-1]]


def _wait_until_idle(harness: Harness, ballast: Process) -> int:
    """Returns how many readings there are, once an earlier server's memory is back."""

    def is_idle() -> bool:
        return any(used < _GIB // 16 for used in _readings(ballast)[-1:])

    ballast.wait_until(is_idle, harness.timeout, "never saw the card idle")
    return len(_readings(ballast))


def _host_peak(server: Server) -> int:
    memory = RankMemory()
    memory.sample(server.process.child.pid)
    return max(map(memory.private_bytes, memory.peaks))


def _plan(harness: Harness, name: str, options: processes.Command) -> Json:
    arguments = ["plan", *options, "--numerics", "invariant", "--json"]
    process = harness.product.start(arguments, harness.logs / f"budget-{name}-plan")
    processes.wait([process], harness.timeout)
    plan: Json = json.loads(process.stdout())
    is_limited = "--context" in options or "shortened" in plan["reason"]
    if harness.device == "cuda" and not is_limited:
        raise CheckError(f"memory does not limit the context of {plan['context']}")
    return plan


def _status(server: Server) -> Json:
    server.connection.request("GET", "/status")
    status: Json = json.load(server.connection.getresponse())
    return status


def _fill(server: Server, model: Path, plan: Json) -> str:
    load = Load(server, plan)
    load.capture_graphs()
    if (context := _status(server)["plan"]["context"]) != plan["context"]:
        raise CheckError(f"serve has a context of {context}, and plan gave {plan['context']}")
    server.connection.close()
    load.fill_context()
    load.fill_pools()
    filled = f"a context of {context}"
    # The tower comes last, when the cache has left it the least memory.
    if (processor := model / "preprocessor_config.json").exists():
        filled += f" and a picture of {load.show_picture(read_json(processor))} tokens"
    if restarts := _status(server)["restarts"]:
        raise server.process.error(f"took {restarts} restarts")
    return filled


def _check_for_retries(trace: Path) -> None:
    """A step that runs out of memory is tried again in a new generation, and no client sees it."""
    steps = [event for event in read_json(trace)["traceEvents"] if event.get("cat") == "step"]
    if len(generations := {step["args"]["generation"] for step in steps}) != 1:
        raise CheckError(f"steps ran in generations {sorted(generations)}, so one of them failed")


def _check(harness: Harness, ballast: Process | None, name: str, model: Path) -> str:
    first_reading = _wait_until_idle(harness, ballast) if ballast else 0
    options: processes.Command = ["--model", model, "--ranks", 1]
    if name == "quantized":
        lower = ["--quantize", "int4", "--kv-cache", "fp8"]
        options = [*options, *lower, "--context", _QUANTIZED_CONTEXT[harness.device]]
    plan = _plan(harness, name, options)
    figures = harness.figures.setdefault("budget", {})[name] = {"plan": plan}
    trace = harness.scratch / f"budget-{name}-trace.json"
    options = [*options, "--step-timeout", 120, "--trace", trace]
    with serve(harness, f"budget-{name}", options) as server:
        filled = _fill(server, model, plan)
        peak = max(_readings(ballast)[first_reading:]) if ballast else _host_peak(server)
    _check_for_retries(trace)
    budget = plan["ranks"][0]["memory_bytes"]
    figures["peak"] = {"bytes": peak, "ratio": peak / budget}
    detail = f"plan {budget / _GIB:.2f} GiB, peak {peak / _GIB:.2f} GiB, "
    detail += f"ratio {peak / budget:.3f}, with {filled}"
    # A tiny model's budget is nearly all reserve, so on the CPU the ratio says nothing.
    if ballast and not _LEAST_RATIO <= peak / budget <= 1:
        raise CheckError(detail)
    return detail


def _dense(harness: Harness) -> Path:
    model = endless(harness.models.whole(), harness.scratch / "budget-dense")
    positions = {"max_position_embeddings": _DENSE_POSITIONS[harness.device]}
    write_json(model / "config.json", {**read_json(model / "config.json"), **positions})
    return model


def _hybrid(harness: Harness) -> Path:
    model = harness.scratch / "budget-hybrid"
    command = processes.module("reference.gpu_check.budget_model", model, harness.device)
    processes.run(command, harness.logs / "budget-hybrid-model", harness.timeout)
    return model


def _quantized(harness: Harness) -> Path:
    model = harness.models.real(_QUANTIZED_LAYERS, "cpu")
    return endless(model, harness.scratch / "budget-quantized")


def run(harness: Harness) -> None:
    makers = {"dense": _dense, "hybrid": _hybrid, "quantized": _quantized}
    with _ballast(harness) as ballast, ThreadPoolExecutor() as pool:
        made = {name: pool.submit(makers[name], harness) for name in makers if harness.wants(name)}
        for name, model in made.items():
            if error := model.exception():
                harness.fail(f"budget: {name}", error)
            else:
                harness.check(f"budget: {name}", _check, harness, ballast, name, model.result())
                shutil.rmtree(model.result())
