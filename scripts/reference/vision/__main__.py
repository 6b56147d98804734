"""Makes the tiny vision-language models, their tasks and transformers' outcomes."""

import argparse
from pathlib import Path

from reference.fixtures import write_expected
from reference.vision.folder import write_model
from reference.vision.models import MODELS
from reference.vision.tasks import write_model_tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()

    whole, sharded = [], []
    for name, model in MODELS.items():
        write_model(folder / "models" / name, model)
        tasks = write_model_tasks(folder / "tasks" / name, folder / "models" / name)
        whole += tasks
        sharded += tasks if model.has_tp_plan else []

    write_expected(folder, MODELS, whole, sharded)


if __name__ == "__main__":
    main()
