"""Every family under transformers 5.19.0, on one rank and on two, bit for bit."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from reference import processes
from reference.files import read_json, write_json
from reference.gpu_check.harness import Harness, Outcomes, same_outcomes
from reference.releases import V3_8
from reference.shapes import HYBRID_LAYERS, Json
from reference.tasks import write_real_shape_tasks
from reference.transformers_5_19.cases import CASES

Tasks = dict[str, list[Path]]

# Each process costs its imports, so one takes many models. A card's machine has cores for more.
_SHARES = {"cuda": 3, "cpu": 1}
# Ranks that share a card take milliseconds for each collective, so two get only this dtype.
_SPLIT_DTYPE = "bfloat16"


def _tasks(harness: Harness) -> Tasks:
    folder = harness.scratch / "transformers-5.19"
    command = processes.module("reference.transformers_5_19", folder, "--tasks-only")
    processes.run(command, harness.logs / "models-transformers-5.19", harness.timeout)
    tasks = {name: list(map(Path, its)) for name, its in read_json(folder / "tasks.json").items()}
    if harness.device == "cuda" and harness.wants(HYBRID_LAYERS):
        tasks[HYBRID_LAYERS] = write_real_shape_tasks(folder / "real", harness.models.hybrid())
        for path in tasks[HYBRID_LAYERS]:
            write_json(path, V3_8.task(read_json(path)))
    return {name: its for name, its in tasks.items() if harness.wants(name)}


def _to_split(harness: Harness, tasks: Tasks) -> Tasks:
    def is_wanted(task: Path) -> bool:
        return harness.device == "cpu" or read_json(task)["dtype"] == _SPLIT_DTYPE

    planned = [name for name in tasks if name not in CASES or CASES[name].has_tp_plan]
    return {name: list(filter(is_wanted, tasks[name])) for name in planned}


def _compare(actual: Outcomes, expected: Outcomes, tasks: list[Path]) -> str:
    own: Future[list[Json]] = Future()
    own.set_result([outcome for outcome in actual.result() if Path(outcome["task"]) in tasks])
    return same_outcomes(own, expected)


def _check_share(harness: Harness, number: int, ranks: int, tasks: Tasks) -> None:
    name, files = (
        f"transformers-5.19-{ranks}-{number}",
        [it for its in tasks.values() for it in its],
    )
    mode, label = ("device_map", "1 rank") if ranks == 1 else ("tensor_parallel", "2 ranks")
    pair = harness.start_launch(name, files, ranks, mode), harness.transformers(name, files, ranks)
    for model, its in tasks.items():
        harness.check(f"transformers-5.19: {model}, {label}", _compare, *pair, its)


def run(harness: Harness) -> None:
    whole, shares = _tasks(harness), _SHARES[harness.device]
    with ThreadPoolExecutor(2 * shares if harness.device == "cuda" else 1) as pool:
        checks = [
            pool.submit(_check_share, harness, number, ranks, share)
            for ranks, tasks in ((1, whole), (2, _to_split(harness, whole)))
            for number in range(shares)
            if (share := dict(list(tasks.items())[number::shares]))
        ]
    for check in checks:
        check.result()
