"""Makes the tiny models, their tasks and transformers' outcomes for the end-to-end tests.

`expected.json` is written last. It maps a mode, then a model, to a list of outcomes.
"""

import argparse
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from reference.checkpoint import write_model
from reference.expected import expected_outcomes
from reference.files import write_json
from reference.shapes import END, SLIDING_WINDOW, TINY, TOKEN_RULES, Json
from reference.tasks import write_tiny_tasks

_TIMEOUT = 1200
_RULES_MODEL = "llama-token-rules"


def _tasks_without_each_rule(folder: Path) -> list[Path]:
    shape = TINY[_RULES_MODEL]
    tasks = []
    for rule in TOKEN_RULES:
        generation = {key: value for key, value in shape.generation.items() if key != rule}
        model = folder / f"without-{rule}" / _RULES_MODEL
        write_model(model, replace(shape, generation={"eos_token_id": END, **generation}))
        written = write_tiny_tasks(model.parent / "tasks", model, shape)
        tasks += [path for path in written if path.name.startswith("float32")]
    return tasks


def _under(outcomes: list[Json], folder: Path) -> list[Json]:
    return [outcome for outcome in outcomes if Path(outcome["task"]).is_relative_to(folder)]


def _check_that_the_tasks_exercise_every_rule(outcomes: list[Json], folder: Path) -> None:
    """Refuses fixtures that a decoder with no sliding window or token rules would pass."""
    ruled = {
        Path(outcome["task"]).name: outcome["tokens"]
        for outcome in _under(outcomes, folder / "tasks" / _RULES_MODEL)
    }
    for rule in TOKEN_RULES:
        unruled = _under(outcomes, folder / f"without-{rule}")
        if all(outcome["tokens"] == ruled[Path(outcome["task"]).name] for outcome in unruled):
            raise ValueError(f"no task's tokens depend on {rule}")
    for model in ("mistral", "qwen2-sliding"):
        spans = [
            (outcome["prompt_tokens"], outcome["prompt_tokens"] + len(outcome["tokens"][0]) - 1)
            for outcome in _under(outcomes, folder / "tasks" / model)
        ]
        crosses = any(start < SLIDING_WINDOW < end for start, end in spans)
        if not crosses or all(start <= SLIDING_WINDOW for start, _ in spans):
            raise ValueError(f"the tasks of {model} do not pass its window in both phases")


def maker_arguments(description: str | None) -> tuple[Path, bool]:
    """The folder to write, and whether only the tasks are wanted."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks-only", action="store_true", help="list every task, and run none")
    args = parser.parse_args()
    return args.folder.resolve(), args.tasks_only


def write_expected(
    folder: Path,
    names: Collection[str],
    whole: list[Path],
    sharded: list[Path],
    check: Callable[[list[Json], Path], None] | None = None,
) -> None:
    """Runs tasks on one rank and on two. Those of each model are in `tasks/NAME`."""
    one_rank = expected_outcomes(whole, 1, "cpu", folder / "logs" / "one-rank", _TIMEOUT)
    if check:
        check(one_rank, folder)
    two_ranks = expected_outcomes(sharded, 2, "cpu", folder / "logs" / "two-ranks", _TIMEOUT)
    modes = {"device_map": one_rank, "tensor_parallel": two_ranks}
    expected = {
        mode: {name: _under(outcomes, folder / "tasks" / name) for name in names}
        for mode, outcomes in modes.items()
    }
    write_json(folder / "expected.json", expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    tasks = folder / "tasks"

    whole, sharded = [], []
    for name, shape in TINY.items():
        model = folder / "models" / name
        write_model(model, shape)
        whole += write_tiny_tasks(tasks, model, shape)
        sharded += write_tiny_tasks(tasks, model, shape, tensor_parallel=True)
    whole += _tasks_without_each_rule(folder)

    write_expected(folder, TINY, whole, sharded, _check_that_the_tasks_exercise_every_rule)


if __name__ == "__main__":
    main()
