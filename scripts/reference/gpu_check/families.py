"""Every tiny model in every dtype on one rank, bit for bit."""

from concurrent.futures import ThreadPoolExecutor

from reference.beams.cases import write_beam_tasks
from reference.gpu_check.harness import Harness, Outcomes, same_outcomes
from reference.shapes import TINY
from reference.tasks import write_tiny_tasks

# Each process costs a CUDA context, and a Python one its imports too.
_REFERENCE_PROCESSES = 4
_LAUNCHES_AT_ONCE = 4


def run(harness: Harness) -> None:
    names = list(TINY)
    folder = harness.scratch / "families"
    tasks = {
        name: write_tiny_tasks(folder, harness.models.tiny(name), TINY[name]) for name in names
    }
    tasks["beams"] = write_beam_tasks(folder / "beams")
    names.append("beams")

    expected: dict[str, Outcomes] = {}
    for index in range(_REFERENCE_PROCESSES):
        share = names[index::_REFERENCE_PROCESSES]
        files = [task for name in share for task in tasks[name]]
        expected |= dict.fromkeys(share, harness.transformers(f"families-{index}", files, 1))

    with ThreadPoolExecutor(_LAUNCHES_AT_ONCE) as pool:
        actual = {
            name: pool.submit(harness.launch, f"families-{name}", tasks[name], 1, "device_map")
            for name in names
        }
        for name in names:
            harness.check(f"families: {name}", same_outcomes, actual[name], expected[name])
