"""Makes the tiny models' quantised tasks and outcomes, laid out as `reference.fixtures` does."""

from reference.bitsandbytes.cases import MODELS, write_tiny
from reference.bitsandbytes.expected import expected_outcomes
from reference.bitsandbytes.library import library_folder
from reference.files import write_json
from reference.fixtures import maker_arguments


def main() -> None:
    folder, tasks_only = maker_arguments(__doc__)
    tasks = {name: write_tiny(folder, name) for name in MODELS}
    if tasks_only:
        write_json(folder / "tasks.json", {name: list(map(str, tasks[name])) for name in MODELS})
        return
    files = [task for name in MODELS for task in tasks[name]]
    outcomes = iter(expected_outcomes(files, "cpu", folder / "logs" / "one-rank", 1200))
    by_model = {name: [next(outcomes) for _ in tasks[name]] for name in MODELS}
    write_json(folder / "expected.json", {"device_map": by_model, "library": library_folder()})


if __name__ == "__main__":
    main()
