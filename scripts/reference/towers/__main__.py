"""Makes the tests' share of the tasks and its outcomes, laid out as `reference.fixtures` does."""

from pathlib import Path

from reference.files import write_json
from reference.fixtures import maker_arguments, write_expected
from reference.towers.models import MODELS
from reference.transformers_5_19.cases import seeing

# `scripts/gpu-check` runs the others too. In the first, Gemma 4 generates an image token.
_WHOLE = ("float16-greedy-text", "float32-greedy-two-images", "float32-greedy-shapes", "bfloat16")


def _is_sharded(task: Path, wants_all: bool) -> bool:
    # transformers fails in Gemma 4's tower once it has split it.
    if task.parent.name == "gemma4":
        return task.stem.endswith("text") and (wants_all or task.stem.startswith("float16"))
    return wants_all or task.stem == "float32-greedy-two-images"


def main() -> None:
    folder, tasks_only = maker_arguments(__doc__)

    whole, sharded = [], []
    for name, model in MODELS.items():
        tasks = seeing(model).write(folder, name)
        whole += [it for it in tasks if tasks_only or it.name.startswith(_WHOLE)]
        sharded += [it for it in tasks if model.has_tp_plan and _is_sharded(it, tasks_only)]

    if tasks_only:
        write_json(folder / "tasks.json", [list(map(str, tasks)) for tasks in (whole, sharded)])
    else:
        write_expected(folder, MODELS, whole, sharded)


if __name__ == "__main__":
    main()
