"""Each transport gives one rank's digest, and survives the loss of a rank in a step or a join."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reference import processes
from reference.files import read_json
from reference.gpu_check.faults import check_recovery
from reference.gpu_check.harness import CheckError, Harness, compare_outcomes
from reference.gpu_check.models import endless
from reference.rank_memory import children_of
from reference.shapes import Json
from reference.tasks import FILTERS, task, text_of, write_tasks

_TRANSPORTS = ("peer", "host", "nccl")
# The first prompt is gathered in overlapping slices, and the last in tagged words. The sequences'
# logits go through the copy engines, inside a graph.
_TASKS: dict[str, tuple[int, Json]] = {
    "long": (1600, {"max_new_tokens": 4}),
    "wide": (40, {"max_new_tokens": 3, "num_return_sequences": 12, **FILTERS}),
    "short": (3, {"max_new_tokens": 6}),
}


def _outcomes(
    harness: Harness, tasks: list[Path], ranks: int, mode: str, transport: str
) -> list[Json]:
    product = harness.product_for("invariant").with_options("--exchange", transport)
    log = harness.logs / f"exchanges-{transport}-{mode}-{ranks}"
    launch = product.run_tasks(tasks, ranks, mode, log, harness.timeout)
    if launch.report["restarts"] or "trying once more" in Path(f"{log}.err").read_text():
        raise CheckError(f"{log.name} did not run undisturbed")
    return launch.outcomes


def _digests(harness: Harness) -> None:
    folder = harness.scratch / "exchanges"
    model, scale = endless(harness.models.real(), folder / "model"), harness.device == "cpu"
    tasks = {
        name: task(model, "bfloat16", text_of(length // 8 + 1 if scale else length), 7, **settings)
        for name, (length, settings) in _TASKS.items()
    }
    files = write_tasks(folder, tasks)
    alone = _outcomes(harness, files, 1, "device_map", "auto")

    def compare(ranks: int, mode: str, transport: str) -> str:
        return compare_outcomes(_outcomes(harness, files, ranks, mode, transport), alone)

    splits = [(2, "tensor_parallel"), (3, "tensor_parallel"), (4, "tensor_parallel")]
    # Every rank that waits for a peer takes turns on the card from all the others.
    with ThreadPoolExecutor(6) as pool:
        for ranks, mode in [*splits, (3, "device_map")]:
            for transport in _TRANSPORTS:
                name = f"exchanges: {transport}, {mode.replace('_', ' ')} on {ranks} = 1 rank"
                pool.submit(harness.check, name, compare, ranks, mode, transport)


def _killed_in_a_join(harness: Harness, model: Path, transport: str) -> str:
    log = harness.logs / f"exchanges-join-{transport}"
    arguments: list[str | int | Path] = ["run", "--model", model, "--prompt", "Name a river."]
    arguments += ["--max-new-tokens", 4, "--ranks", 2, "--share-gpu", "--exchange", transport]
    arguments += ["--report", f"{log}.json", "--log", "debug"]
    process = harness.product.start(arguments, log)
    began = f"checking the {transport} transport"
    process.wait_until(lambda: began in process.stderr(), harness.timeout, "never joined")
    survivor, victim = sorted(children_of(process.child.pid))
    os.kill(victim, signal.SIGKILL)
    processes.wait([process], harness.timeout)
    report = read_json(Path(f"{log}.json"))
    if "killed by SIGKILL while joining" not in process.stderr():
        raise process.error("was killed outside the join")
    if (report["restarts"], report["ranks"][0]["pid"]) != (1, survivor):
        raise process.error("did not keep its survivor")
    return "its peer gave the join up, and formed a group with the replacement"


def _faults(harness: Harness) -> None:
    model = endless(harness.models.tiny("qwen3"), harness.scratch / "exchange-faults")
    with ThreadPoolExecutor() as pool:
        for transport in _TRANSPORTS:
            name = f"exchanges: {transport}, a rank killed or stopped in a step"
            case = ("invariant", "tensor-parallel", transport)
            pool.submit(harness.check, name, check_recovery, harness, model, case)
            if harness.device == "cuda":
                name = f"exchanges: {transport}, a rank killed in a join"
                pool.submit(harness.check, name, _killed_in_a_join, harness, model, transport)


def _report(harness: Harness) -> str:
    arguments: list[str | int | Path] = ["bench", "report", "--json", "--ranks", 2, "--runs", 1]
    arguments += ["--model", harness.models.tiny("qwen3"), "--prompt-tokens", 8, "--new-tokens", 4]
    on_cards = harness.device == "cuda"
    log = harness.logs / "exchanges-report"
    process = harness.product.start([*arguments, *(["--share-gpu"] if on_cards else [])], log)
    processes.wait([process], harness.timeout)
    report = json.loads(process.stdout())
    passed = tuple(each["transport"] for each in report["transports"] if not each["failure"])
    digests = [run["logits_sha256"] for run in report["runs_by_split"]]
    if (passed, digests) != ((_TRANSPORTS, digests[:1] * 5) if on_cards else ((), digests[:1] * 3)):
        raise CheckError(f"{passed} passed their checks, and the digests are {digests}")
    return f"{len(digests)} splits gave one digest"


def run(harness: Harness) -> None:
    if harness.wants("digests"):
        _digests(harness)
    if harness.wants("faults"):
        _faults(harness)
    if harness.wants("report"):
        harness.check("exchanges: bench report", _report, harness)
