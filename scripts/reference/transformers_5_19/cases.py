"""Every family, and the variants that 5.19.0 treats in a way of their own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file

from reference.checkpoint import write_model
from reference.files import read_json, write_json
from reference.modern.folder import write_modern_model
from reference.modern.shapes import MODERN, hybrid
from reference.releases import V3_8
from reference.shapes import TINY, Json, Shape
from reference.tasks import DTYPES, FILTERS, HEARTBEAT, QWEN_DEFAULTS, task, text_of, write_tasks
from reference.vision import folder as vision_folder
from reference.vision.models import MODELS, Model
from reference.vision.tasks import write_model_tasks

# With its template, four chunks of linear attention, of which the last is not full.
_CHUNKS = text_of(200)
_TEXT_TASKS: dict[str, tuple[str, Json]] = {
    "greedy": ("Hi", {}),
    "greedy-chunks": (_CHUNKS, HEARTBEAT),
    "sampled-chunks": (_CHUNKS, QWEN_DEFAULTS),
    "sampled-rows": ("Name a river.", {**FILTERS, "num_return_sequences": 3}),
    "beams": ("Name a river.", {"num_beams": 3, "num_return_sequences": 2}),
}


def _write_text_tasks(folder: Path, model: Path) -> list[Path]:
    tasks = {
        f"{dtype}-{name}": task(model, dtype, prompt, 7, max_new_tokens=8, **generation)
        for dtype in DTYPES
        for name, (prompt, generation) in _TEXT_TASKS.items()
    }
    return write_tasks(folder, tasks)


@dataclass(frozen=True)
class Case:
    write_model: Callable[[Path], None]
    has_tp_plan: bool = True
    write_tasks: Callable[[Path, Path], list[Path]] = _write_text_tasks

    def write(self, folder: Path, name: str) -> list[Path]:
        """Writes `models/NAME` and `tasks/NAME`, and returns the tasks."""
        self.write_model(folder / "models" / name)
        tasks = self.write_tasks(folder / "tasks" / name, folder / "models" / name)
        for path in tasks:
            write_json(path, V3_8.task(read_json(path)))
        return tasks


def _write_one_row_tasks(folder: Path, model: Path) -> list[Path]:
    """For several rows 5.19.0 mixes up Qwen3.5's image patches, which is a known difference."""
    tasks = write_model_tasks(folder, model)
    for path in [path for path in tasks if path.stem.endswith("sampled-rows")]:
        tasks.append(path.with_stem(path.stem.removesuffix("-rows")))
        content = read_json(path)
        content["generation_config"]["num_return_sequences"] = 1
        write_json(tasks[-1], content)
    return [path for path in tasks if not path.stem.endswith(("sampled-rows", "beams"))]


def seeing(model: Model) -> Case:
    write = partial(vision_folder.write_model, model=model)
    is_qwen3_5 = model.config["model_type"].startswith("qwen3_5")
    return Case(write, model.has_tp_plan, _write_one_row_tasks if is_qwen3_5 else write_model_tasks)


def _tied(model: Model, declared_by_decoder: bool) -> Model:
    text = {**model.config["text_config"], "tie_word_embeddings": declared_by_decoder}
    return replace(model, config=model.config | {"tie_word_embeddings": True, "text_config": text})


def _write_with_stored_head(folder: Path) -> None:
    """Small Qwen3 checkpoints store their tied head a second time."""
    write_model(folder, TINY["llama-tied"])
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _write_ungrouped_hybrid(folder: Path) -> None:
    """Its keys are never copied, and with no template a prompt is shorter than its convolution."""
    write_model(folder, Shape(hybrid("Qwen3_5", "qwen3_5_text", linear_num_key_heads=4)))
    settings = read_json(folder / "tokenizer_config.json")
    del settings["chat_template"]
    write_json(folder / "tokenizer_config.json", settings)


CASES = {
    **{name: Case(partial(write_model, shape=it), it.has_tp_plan) for name, it in TINY.items()},
    **{name: Case(partial(write_modern_model, name=name)) for name in MODERN},
    **{f"vision-{name}": seeing(model) for name, model in MODELS.items()},
    "llama-tied-stored": Case(_write_with_stored_head),
    "qwen3-5-ungrouped": Case(_write_ungrouped_hybrid),
    "vision-qwen3-5-tied": seeing(_tied(MODELS["qwen3-5"], declared_by_decoder=False)),
    "vision-qwen3-5-moe-tied": seeing(_tied(MODELS["qwen3-5-moe"], declared_by_decoder=True)),
}
