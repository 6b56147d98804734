"""Makes the tiny vision-language models, their tasks and transformers' outcomes."""

from reference.files import write_json
from reference.fixtures import maker_arguments, write_expected
from reference.vision.folder import write_model
from reference.vision.models import FULL_TILES, MODELS
from reference.vision.prediction_head import write_models_with_heads
from reference.vision.tasks import write_model_tasks


def main() -> None:
    folder, tasks_only = maker_arguments(__doc__)

    whole, sharded = [], []
    for name, model in MODELS.items():
        write_model(folder / "models" / name, model)
        tasks = write_model_tasks(folder / "tasks" / name, folder / "models" / name)
        whole += tasks
        sharded += tasks if model.has_tp_plan else []

    write_model(folder / "models" / "full-tiles", FULL_TILES)
    write_models_with_heads(folder / "models")

    if tasks_only:
        write_json(folder / "tasks.json", [list(map(str, tasks)) for tasks in (whole, sharded)])
    else:
        write_expected(folder, MODELS, whole, sharded)


if __name__ == "__main__":
    main()
