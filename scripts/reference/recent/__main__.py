"""Makes the models, their tasks and their outcomes, laid out as `reference.fixtures` does.

transformers 5.19.0 is their judge, and 5.14.1 gets one task of each on one rank.
"""

from pathlib import Path

from reference.expected import expected_outcomes
from reference.files import read_json, write_json
from reference.fixtures import maker_arguments, write_expected
from reference.recent.folder import write_recent_model
from reference.recent.shapes import NAMES, ONLY_FOR_5_19, PLACEHOLDER, WITHOUT_TENSOR_PARALLEL
from reference.releases import V3_8
from reference.tasks import DTYPES, FILTERS, task, text_of, write_tasks
from reference.vision.tasks import image

_TIMEOUT = 1200
# The first passes the sliding window as it decodes, and the second in its prompt.
_SHORT, _LONG = text_of(16), text_of(69) + PLACEHOLDER


def _write_tasks(folder: Path, model: Path) -> list[Path]:
    # To text alone, the stock worker gives only the first of a vision model's answers.
    rows = 1 if "text_config" in read_json(model / "config.json") else 2
    tasks = {}
    for dtype in DTYPES:
        tasks[f"{dtype}-greedy"] = task(model, dtype, _SHORT, max_new_tokens=10)
        tasks[f"{dtype}-sampled"] = task(
            model, dtype, _LONG, 7, max_new_tokens=4, num_return_sequences=rows, **FILTERS
        )
    tasks["bfloat16-beams"] = task(model, "bfloat16", _SHORT, num_beams=3, max_new_tokens=5)
    if model.name == "qwen3-vl-moe":
        content = [image(60, 84, 0), {"type": "text", "text": _SHORT}]
        seeing = task(model, "bfloat16", "", 7, max_new_tokens=4, num_return_sequences=2, **FILTERS)
        tasks["bfloat16-image"] = seeing | {"messages": [{"role": "user", "content": content}]}
    return write_tasks(folder, {name: V3_8.task(it) for name, it in tasks.items()})


def _write_older_task(folder: Path, model: Path) -> Path:
    older = task(model, "bfloat16", _LONG, max_new_tokens=6)
    return write_tasks(folder, {"bfloat16-older-release": older})[0]


def main() -> None:
    folder, tasks_only = maker_arguments(__doc__)

    whole, sharded, older = [], [], {}
    for name in NAMES:
        model, its_tasks = folder / "models" / name, folder / "tasks" / name
        write_recent_model(model, name)
        tasks = _write_tasks(its_tasks, model)
        whole += tasks
        sharded += [] if name in WITHOUT_TENSOR_PARALLEL else tasks
        if name != ONLY_FOR_5_19:
            older[name] = _write_older_task(its_tasks, model)
    if tasks_only:
        write_json(folder / "tasks.json", [list(map(str, tasks)) for tasks in (whole, sharded)])
        return
    outcomes = expected_outcomes([*older.values()], 1, "cpu", folder / "logs" / "older", _TIMEOUT)
    write_expected(folder, NAMES, whole, sharded)
    expected = read_json(folder / "expected.json")
    for name, outcome in zip(older, outcomes, strict=True):
        expected["device_map"][name].append(outcome)
    write_json(folder / "expected.json", expected)


if __name__ == "__main__":
    main()
