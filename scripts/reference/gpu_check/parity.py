"""A few layers of a real shape, in every mode, bit for bit."""

from reference.beams.cases import write_real_shape_beam_tasks
from reference.gpu_check.harness import Harness, same_outcomes
from reference.tasks import text_of, write_real_shape_tasks


def run(harness: Harness) -> None:
    folder, model = harness.scratch / "parity", harness.models.real()
    tasks = write_real_shape_tasks(folder, model)
    # Long enough that the cache is reordered in several parts.
    tasks += write_real_shape_beam_tasks(folder, model, text_of(800))

    one_rank = harness.start_launch("parity-1", tasks, 1, "device_map")
    pairs = {
        "1 rank = transformers": (one_rank, harness.transformers("parity-1", tasks, 1)),
        "2-stage device map = 1 rank": (
            harness.start_launch("parity-stages", tasks, 2, "device_map"),
            one_rank,
        ),
    }
    # Two ranks cannot show a wrong order of summing.
    for ranks in (2, 4):
        pairs[f"{ranks}-rank tensor parallel = transformers"] = (
            harness.start_launch(f"parity-{ranks}", tasks, ranks, "tensor_parallel"),
            harness.transformers(f"parity-{ranks}", tasks, ranks),
        )
    for name, pair in pairs.items():
        harness.check(f"parity: {name}", same_outcomes, *pair)
