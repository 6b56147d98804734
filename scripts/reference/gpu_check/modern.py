"""The tiny models with experts, linear attention, newer blocks and vision towers, on the card."""

from pathlib import Path

from reference import processes
from reference.files import read_json
from reference.gpu_check.harness import Harness, Outcomes, same_outcomes

# They also run transformers on the CPU, which takes minutes.
_MAKING_TIMEOUTS = 4


def _check(harness: Harness, name: str, whole: list[Path], sharded: list[Path]) -> None:
    def start(label: str, tasks: list[Path], ranks: int, mode: str) -> Outcomes:
        numerics = "invariant" if label.startswith("invariant") else "reference"
        return harness.start_launch(f"modern-{name}-{label}", tasks, ranks, mode, numerics)

    one_rank = start("1", whole, 1, "device_map")
    unsearched = [task for task in whole if "num_beams" not in read_json(task)["generation_config"]]
    pairs = {
        "1 rank = transformers": (one_rank, harness.transformers(f"modern-{name}-1", whole, 1)),
        "2 stages = 1 rank": (start("stages", whole, 2, "device_map"), one_rank),
        "invariant, 3 ranks = 1": (
            start("invariant-3", unsearched, 3, "tensor_parallel"),
            start("invariant-1", unsearched, 1, "device_map"),
        ),
    }
    if sharded:
        pairs["tensor parallel = transformers"] = (
            start("2", sharded, 2, "tensor_parallel"),
            harness.transformers(f"modern-{name}-2", sharded, 2),
        )
    for label, pair in pairs.items():
        harness.check(f"modern: {name}, {label}", same_outcomes, *pair)


def run(harness: Harness) -> None:
    for maker in ("modern", "vision"):
        folder, log = harness.scratch / maker, harness.logs / f"models-{maker}"
        processes.run(processes.module(maker, folder), log, _MAKING_TIMEOUTS * harness.timeout)
        made = read_json(folder / "expected.json")
        for name in made["device_map"]:
            whole, sharded = (
                [Path(outcome["task"]) for outcome in made[mode][name]]
                for mode in ("device_map", "tensor_parallel")
            )
            _check(harness, name, whole, sharded)
