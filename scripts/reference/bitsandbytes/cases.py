"""The models, settings and shapes of input that quantised tasks are compared on."""

from pathlib import Path

from reference.releases import V3_8
from reference.shapes import Json
from reference.tasks import FILTERS, HEARTBEAT, task, text_of, write_tasks
from reference.transformers_5_19.cases import CASES
from reference.vision.tasks import image

_FP4: Json = {"load_in_4bit": True}
_NF4 = _FP4 | {"bnb_4bit_quant_type": "nf4"}
_DOUBLE: Json = {"bnb_4bit_use_double_quant": True}
_INT8: Json = {"load_in_8bit": True}
# A task's dtype and `quant_kwargs`.
FOUR_BIT: dict[str, tuple[str, Json]] = {
    "heartbeat": ("bfloat16", _NF4 | {"bnb_4bit_compute_dtype": "bfloat16"}),
    "nf4-double": ("float16", _NF4 | _DOUBLE),
    "fp4-double-stored": ("bfloat16", _FP4 | _DOUBLE | {"bnb_4bit_quant_storage": "bfloat16"}),
    "nf4-wider": ("bfloat16", _NF4 | {"bnb_4bit_compute_dtype": "float32"}),
    "fp4-narrower": ("float32", _FP4 | {"bnb_4bit_compute_dtype": "float16"}),
    "fp4": ("auto", _FP4),
}
# Few activations of a random model reach the default threshold, and many reach 2.7.
EIGHT_BIT: dict[str, tuple[str, Json]] = {
    "int8": ("bfloat16", _INT8),
    "int8-outliers": ("bfloat16", _INT8 | {"llm_int8_threshold": 2.7}),
    "int8-zero": ("bfloat16", _INT8 | {"llm_int8_threshold": 0.0}),
    "int8-half": ("float16", _INT8 | {"llm_int8_threshold": 2.7}),
}
SETTINGS = FOUR_BIT | EIGHT_BIT

# With biases, Conv1D, joined matrices, experts, a shared expert's gate and each kind of tower.
MODELS = {
    "qwen3": ["heartbeat", "int8"],
    "llama-biases": list(SETTINGS),
    "llama-tied": ["fp4"],
    "gpt2": ["nf4-double", "int8-outliers"],
    "phi3": ["nf4-double"],
    "qwen3-5-moe": ["heartbeat"],
    "vision-qwen3-5": ["heartbeat", "int8-outliers"],
    "vision-qwen2-5-vl": ["heartbeat"],
    "vision-idefics3": ["nf4-double"],
}

Inputs = dict[str, tuple[str | list[Json], Json]]


def _rows(count: int) -> tuple[str, Json]:
    return "Hi", {**FILTERS, "num_return_sequences": count}


# A card's kernel depends on the number of rows, with limits from 3 to 1,536.
TINY_INPUTS: Inputs = {"greedy": ("Hi", HEARTBEAT), "beams": (text_of(150), {"num_beams": 5})}
REAL_INPUTS: Inputs = {
    **{f"prompt-{length}": (text_of(length), HEARTBEAT) for length in (1, 20, 40, 200, 600)},
    **{f"rows-{count}": _rows(count) for count in (3, 6, 9)},
    "beams": (text_of(100), {"num_beams": 4}),
}
_PICTURE: Inputs = {"image": ([image(86, 40), {"type": "text", "text": "What is it?"}], {})}


def quantized_task(model: Path, setting: str, content: str | list[Json], generation: Json) -> Json:
    dtype, arguments = SETTINGS[setting]
    config = {"quant_method": "bitsandbytes", "quant_kwargs": arguments}
    plain = task(model, dtype, "", 7, **{"max_new_tokens": 5, **generation})
    messages = [{"role": "user", "content": content}]
    return V3_8.task(plain | {"messages": messages, "quantization_config": config})


def write_model_tasks(folder: Path, model: Path, settings: list[str], inputs: Inputs) -> list[Path]:
    tasks = {
        f"{setting}-{name}": quantized_task(model, setting, *input_)
        for setting in settings
        for name, input_ in inputs.items()
    }
    return write_tasks(folder, tasks)


def write_tiny(folder: Path, name: str) -> list[Path]:
    """Writes `models/NAME` and `tasks/NAME`, and returns the tasks."""
    model = folder / "models" / name
    CASES[name].write_model(model)
    inputs = TINY_INPUTS | (_PICTURE if name.startswith("vision") else {})
    return write_model_tasks(folder / "tasks" / name, model, MODELS[name], inputs)
