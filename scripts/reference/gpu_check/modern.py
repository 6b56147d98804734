"""The models with experts, linear attention, newer blocks and vision towers, on the card."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reference import processes
from reference.files import read_json
from reference.gpu_check.harness import Harness, Outcomes, same_outcomes
from reference.shapes import HYBRID_LAYERS
from reference.tasks import write_real_shape_tasks

_MAKERS = ("modern", "vision", "towers")
# A model takes twelve processes. More at once would hide their start no better.
_MODELS_AT_ONCE = 3
# Ranks that share a card take milliseconds for each collective, so several get only this dtype.
_SPLIT_DTYPE = "bfloat16"


def _check(harness: Harness, name: str, whole: list[Path], sharded: list[Path]) -> None:
    def start(label: str, tasks: list[Path], ranks: int, mode: str) -> Outcomes:
        numerics = "invariant" if label.startswith("invariant") else "reference"
        return harness.start_launch(f"{name}-{label}", tasks, ranks, mode, numerics)

    def to_split(tasks: list[Path]) -> list[Path]:
        return [task for task in tasks if read_json(task)["dtype"] == _SPLIT_DTYPE]

    one_rank = start("1", whole, 1, "device_map")
    unsearched = [task for task in whole if "num_beams" not in read_json(task)["generation_config"]]
    pairs = {
        "1 rank = transformers": (one_rank, harness.transformers(f"{name}-1", whole, 1)),
        "2 stages = 1 rank": (start("stages", to_split(whole), 2, "device_map"), one_rank),
        "invariant, 3 ranks = 1": (
            start("invariant-3", to_split(unsearched), 3, "tensor_parallel"),
            start("invariant-1", unsearched, 1, "device_map"),
        ),
    }
    if sharded:
        pairs["tensor parallel = transformers"] = (
            start("2", to_split(sharded), 2, "tensor_parallel"),
            harness.transformers(f"{name}-2", to_split(sharded), 2),
        )
    for label, pair in pairs.items():
        harness.check(f"modern: {name}, {label}", same_outcomes, *pair)


def _check_real_widths(harness: Harness) -> None:
    """libtorch picks other kernels for them, and work that runs side by side overlaps more."""
    tasks = write_real_shape_tasks(harness.scratch / "hybrid-tasks", harness.models.hybrid())
    _check(harness, HYBRID_LAYERS, tasks, tasks)


def _tasks(harness: Harness, maker: str) -> dict[str, list[list[Path]]]:
    """By model, its tasks for one rank and those that transformers can run tensor parallel."""
    try:
        folder = harness.models.with_tasks(maker)
    except processes.ProcessError as error:
        harness.fail(f"modern: making the {maker} models", error)
        return {}
    lists = [list(map(Path, tasks)) for tasks in read_json(folder / "tasks.json")]
    return {
        f"{maker}-{model}": [[task for task in each if task.parent.name == model] for each in lists]
        for model in dict.fromkeys(task.parent.name for task in lists[0])
    }


def run(harness: Harness) -> None:
    with ThreadPoolExecutor(_MODELS_AT_ONCE) as pool:
        made = [pool.submit(_tasks, harness, maker) for maker in _MAKERS]
        checks = [
            pool.submit(_check, harness, name, *tasks)
            for models in made
            for name, tasks in models.result().items()
            if harness.wants(name)
        ]
        if harness.wants(HYBRID_LAYERS):
            checks.append(pool.submit(_check_real_widths, harness))
    for check in checks:
        check.result()
