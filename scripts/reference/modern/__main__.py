"""Makes the models, their tasks and their outcomes, laid out as `reference.fixtures` does."""

from pathlib import Path

from reference.files import write_json
from reference.fixtures import maker_arguments, write_expected
from reference.modern.folder import write_modern_model
from reference.modern.shapes import MODERN
from reference.tasks import DTYPES, task, write_tasks, write_tiny_tasks


def _write_searches(folder: Path, model: Path) -> list[Path]:
    """Beams swap rows, and the states of linear attention must follow."""
    search = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 10}
    tasks = {f"{dtype}-beams": task(model, dtype, "Name a river.", 0, **search) for dtype in DTYPES}
    return write_tasks(folder / model.name, tasks)


def main() -> None:
    folder, tasks_only = maker_arguments(__doc__)

    whole, sharded = [], []
    for name, shape in MODERN.items():
        model = folder / "models" / name
        write_modern_model(model, name)
        whole += write_tiny_tasks(folder / "tasks", model, shape)
        sharded += write_tiny_tasks(folder / "tasks", model, shape, tensor_parallel=True)
    searches = _write_searches(folder / "tasks", folder / "models" / "qwen3-5-moe")
    whole += searches
    sharded += searches
    if tasks_only:
        write_json(folder / "tasks.json", [list(map(str, tasks)) for tasks in (whole, sharded)])
    else:
        write_expected(folder, MODERN, whole, sharded)


if __name__ == "__main__":
    main()
