"""Makes the models, their tasks and their outcomes, laid out as `reference.fixtures` does."""

import argparse
from pathlib import Path

from safetensors.torch import load_file, save_file

from reference.checkpoint import write_model
from reference.files import write_json
from reference.fixtures import write_expected
from reference.modern.shapes import MODERN
from reference.tasks import DTYPES, task, write_tasks, write_tiny_tasks

# These families are published with a tensor for each expert: the block's name, then gate, up, down.
_SEPARATE_EXPERTS = {
    "mixtral": ("block_sparse_moe", ("w1", "w3", "w2")),
    "qwen3-moe": ("mlp", ("gate_proj", "up_proj", "down_proj")),
}


def _separate_experts(path: Path, block: str, parts: tuple[str, str, str]) -> None:
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        stem = name.removesuffix("gate_up_proj")
        stacks = (*tensors.pop(name).chunk(2, dim=1), tensors.pop(f"{stem}down_proj"))
        for part, stack in zip(parts, stacks, strict=True):
            tensors |= {f"{stem}{n}.{part}.weight": one.clone() for n, one in enumerate(stack)}
    renamed = {name.replace(".mlp.", f".{block}."): tensor for name, tensor in tensors.items()}
    save_file(renamed, path, metadata={"format": "pt"})


def _write_searches(folder: Path, model: Path) -> list[Path]:
    """Beams swap rows, and the states of linear attention must follow."""
    search = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 10}
    tasks = {f"{dtype}-beams": task(model, dtype, "Name a river.", 0, **search) for dtype in DTYPES}
    return write_tasks(folder / model.name, tasks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks-only", action="store_true", help="list the tasks, and run none")
    args = parser.parse_args()
    folder = args.folder.resolve()

    whole, sharded = [], []
    for name, shape in MODERN.items():
        model = folder / "models" / name
        write_model(model, shape)
        if name in _SEPARATE_EXPERTS:
            _separate_experts(model / "model.safetensors", *_SEPARATE_EXPERTS[name])
        whole += write_tiny_tasks(folder / "tasks", model, shape)
        sharded += write_tiny_tasks(folder / "tasks", model, shape, tensor_parallel=True)
    searches = _write_searches(folder / "tasks", folder / "models" / "qwen3-5-moe")
    whole += searches
    sharded += searches
    if args.tasks_only:
        write_json(folder / "tasks.json", [list(map(str, tasks)) for tasks in (whole, sharded)])
    else:
        write_expected(folder, MODERN, whole, sharded)


if __name__ == "__main__":
    main()
