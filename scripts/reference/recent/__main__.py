"""Makes the models, their tasks and their outcomes, laid out as `reference.fixtures` does."""

from pathlib import Path

from reference.files import write_json
from reference.fixtures import maker_arguments, write_expected
from reference.recent.folder import write_recent_model
from reference.recent.shapes import NAMES, WITHOUT_TENSOR_PARALLEL
from reference.releases import V3_8
from reference.tasks import DTYPES, FILTERS, task, text_of, write_tasks


def _write_tasks(folder: Path, model: Path) -> list[Path]:
    """The first passes the sliding window as it decodes, and the second in its prompt."""
    kinds = {
        "greedy": (text_of(16), {"max_new_tokens": 10}),
        "sampled-rows": (text_of(70), {"max_new_tokens": 4, "num_return_sequences": 2, **FILTERS}),
    }
    tasks = {
        f"{dtype}-{kind}": V3_8.task(task(model, dtype, prompt, 7, **generation))
        for dtype in DTYPES
        for kind, (prompt, generation) in kinds.items()
    }
    search = task(model, "bfloat16", text_of(16), num_beams=3, max_new_tokens=5)
    return write_tasks(folder, tasks | {"bfloat16-beams": V3_8.task(search)})


def main() -> None:
    folder, tasks_only = maker_arguments(__doc__)

    whole, sharded = [], []
    for name in NAMES:
        write_recent_model(folder / "models" / name, name)
        tasks = _write_tasks(folder / "tasks" / name, folder / "models" / name)
        whole += tasks
        sharded += [] if name in WITHOUT_TENSOR_PARALLEL else tasks
    if tasks_only:
        write_json(folder / "tasks.json", [list(map(str, tasks)) for tasks in (whole, sharded)])
    else:
        write_expected(folder, NAMES, whole, sharded)


if __name__ == "__main__":
    main()
