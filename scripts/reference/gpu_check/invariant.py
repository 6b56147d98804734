"""`invariant` numerics give one digest on any split, alone and in a batch."""

from pathlib import Path

from reference.gpu_check.harness import Harness, Outcomes, same_outcomes
from reference.gpu_check.models import endless
from reference.shapes import TINY
from reference.tasks import DTYPES, FILTERS, task, text_of, write_tasks

_BATCH = 16
# Ranks that share a card are slow at collectives, so the larger groups run only so many tasks.
_FEW = 3


def _batch(model: Path, folder: Path) -> list[Path]:
    """Greedy and sampled in turn. Prompts end on either side of a page, and tasks at odd times."""
    lengths = [300, 40, 1, *range(23, 1000, 37)][:_BATCH]
    tasks = {}
    for seed, length in enumerate(lengths):
        settings = {"max_new_tokens": 6 + seed % 4, **(FILTERS if seed % 2 else {})}
        tasks[f"{length}-bytes"] = task(model, "bfloat16", text_of(length), seed, **settings)
    return write_tasks(folder, tasks)


def _families(harness: Harness, dtype: str, folder: Path) -> list[Path]:
    """The prompt is past the sliding window and into a second page, which the rows then fork."""
    settings = {"max_new_tokens": 3, "num_return_sequences": 2, **FILTERS}
    tasks = {
        name: task(harness.models.tiny(name), dtype, text_of(70), 7, **settings) for name in TINY
    }
    return write_tasks(folder / dtype, tasks)


def run(harness: Harness) -> None:
    folder = harness.scratch / "invariant"

    def start(name: str, tasks: list[Path], ranks: int, mode: str = "tensor_parallel") -> Outcomes:
        mode = mode if ranks > 1 else "device_map"
        return harness.start_launch(f"invariant-{name}", tasks, ranks, mode, "invariant")

    batch = _batch(endless(harness.models.real(), folder / "model"), folder)
    full = start("batch", batch, 1)
    pairs = {
        "2 ranks = 1, in a full batch": (start("2", batch, 2), full),
        "2 stages = 1 rank, in a full batch": (start("stages", batch, 2, "device_map"), full),
        "greedy alone = in a full batch": (start("greedy", batch[:1], 1), full),
        "sampled alone = in a full batch": (start("sampled", batch[-1:], 1), full),
    }
    for ranks in (3, 5):
        pairs[f"{ranks} ranks = 1"] = (start(f"{ranks}", batch[:_FEW], ranks), full)
    for name, pair in pairs.items():
        harness.check(f"invariant: {name}", same_outcomes, *pair)

    # Only now, since every rank that waits for a peer takes turns on the card from the others.
    pairs = {}
    for dtype in DTYPES:
        tasks = _families(harness, dtype, folder)
        pairs[dtype] = (start(f"{dtype}-3", tasks, 3), start(f"{dtype}-1", tasks, 1))
    for dtype, pair in pairs.items():
        harness.check(f"invariant: every family in {dtype}, 3 ranks = 1", same_outcomes, *pair)
