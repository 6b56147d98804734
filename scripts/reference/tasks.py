"""The tasks that the random models are compared on."""

from pathlib import Path

from reference.files import write_json
from reference.shapes import Json, Shape

DTYPES = ("float32", "float16", "bfloat16")

# A byte is a token. The short prompt ends inside the sliding window, the long one far past it.
_SHORT = "Name a river."
_LONG = "The tide tables for the northern harbour list two floods a day, an hour later each day. "

# Each of these removes some tokens that those before it keep.
FILTERS = {
    "do_sample": True,
    "repetition_penalty": 1.3,
    "temperature": 1.4,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.06,
    "typical_p": 0.85,
}

# What the network sends: its heartbeat, and API tasks with Qwen2.5's defaults.
HEARTBEAT: Json = {"do_sample": False, "repetition_penalty": 1.1}
QWEN_DEFAULTS = {
    "do_sample": True,
    "repetition_penalty": 1.05,
    "temperature": 0.7,
    "top_k": 20,
    "top_p": 0.8,
}

PLAIN_GREEDY = ("greedy", "greedy-long")


def text_of(length: int) -> str:
    """A prompt of so many tokens, before the chat template adds its own."""
    return (_LONG * (length // len(_LONG) + 1))[:length]


def task(model: Path, dtype: str, prompt: str, seed: int = 0, **generation: object) -> Json:
    return {
        "model": str(model),
        "messages": [{"role": "user", "content": prompt}],
        "generation_config": generation,
        "dtype": dtype,
        "seed": seed,
    }


def _tiny_tasks(model: Path, dtype: str) -> dict[str, Json]:
    return {
        "greedy": task(model, dtype, _SHORT, max_new_tokens=20),
        "greedy-long": task(model, dtype, _LONG, max_new_tokens=6),
        "sampled": task(model, dtype, _SHORT, 7, max_new_tokens=12, **FILTERS),
        "sampled-rows": task(
            model, dtype, _SHORT, 8, max_new_tokens=16, num_return_sequences=3, **FILTERS
        ),
    }


def write_tasks(folder: Path, tasks: dict[str, Json]) -> list[Path]:
    for name, content in tasks.items():
        write_json(folder / f"{name}.json", content)
    return [folder / f"{name}.json" for name in tasks]


def write_tiny_tasks(
    folder: Path, model: Path, shape: Shape, tensor_parallel: bool = False
) -> list[Path]:
    """The tasks of a tiny model in every dtype, as far as transformers can run them."""
    if tensor_parallel and not shape.has_tp_plan:
        return []
    # transformers gathers a whole tied head from every rank, which only plain greedy survives.
    greedy_only = tensor_parallel and shape.tied
    tasks = {
        f"{dtype}-{name}": content
        for dtype in DTYPES
        for name, content in _tiny_tasks(model, dtype).items()
        if name in PLAIN_GREEDY or not greedy_only
    }
    return write_tasks(folder / model.name, tasks)


def write_real_shape_tasks(folder: Path, model: Path) -> list[Path]:
    """Prompts of about 300 tokens and few steps, since ranks that share a card are slow."""
    prompt, dtype = _LONG * 3, "bfloat16"
    tasks = {
        "greedy": task(model, dtype, prompt, max_new_tokens=8),
        "sampled": task(model, dtype, prompt, 7, max_new_tokens=6, **FILTERS),
        "sampled-rows": task(
            model, dtype, prompt, 8, max_new_tokens=6, num_return_sequences=3, **FILTERS
        ),
    }
    return write_tasks(folder, tasks)
