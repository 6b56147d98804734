"""The models and the tasks."""

from dataclasses import replace
from pathlib import Path

from reference.checkpoint import write_model
from reference.shapes import END, PAD, TINY, Json
from reference.tasks import DTYPES, FILTERS, task, write_tasks

# With so many, answers end at many lengths, and searches before their limit.
_ENDS = {"eos_token_id": [END, *range(3, 250, 7)]}

# The tiny model that each is made from, and what its generation config gains.
_MODELS: dict[str, tuple[str, Json]] = {
    "one-end": ("qwen3", {}),
    "no-end": ("mistral", {"eos_token_id": None}),
    "many-ends": ("llama", {**_ENDS, "pad_token_id": PAD}),
    "when-full": ("qwen2", {**_ENDS, "early_stopping": True, "length_penalty": 2.0}),
    "never": ("llama", {**_ENDS, "early_stopping": "never", "length_penalty": 0.7}),
    "short": ("llama", {**_ENDS, "length_penalty": -0.5, "pad_token_id": 0, "num_beams": 2}),
    "token-rules": ("llama-token-rules", {"min_new_tokens": 3}),
}

_SEARCHES: dict[str, Json] = {
    "greedy": {"num_beams": 4, "num_return_sequences": 4},
    "penalised": {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 1.5},
    "sampled": {"num_beams": 3, "num_return_sequences": 3, **FILTERS},
    # Too few tokens are left for the first step, so ties among the removed ones decide.
    "narrow": {"num_beams": 5, "num_return_sequences": 5, "do_sample": True, "top_k": 1},
    "nucleus": {"num_beams": 2, "do_sample": True, "top_p": 0.05},
    "atypical": {"num_beams": 2, "do_sample": True, "typical_p": 0.05, "min_p": 0.9},
    "by-default": {},
}


def write_beam_tasks(folder: Path) -> list[Path]:
    """Writes the models too. The dtypes take turns, so each search meets all three."""
    tasks = {}
    for index, (name, (base, generation)) in enumerate(_MODELS.items()):
        model, shape = folder / name, TINY[base]
        write_model(model, replace(shape, generation=shape.generation | generation))
        dtype = DTYPES[index % len(DTYPES)]
        for seed, (search, settings) in enumerate(_SEARCHES.items()):
            if "num_beams" in settings | generation:
                content = task(model, dtype, "Name a river.", seed, max_new_tokens=16, **settings)
                tasks[f"{name}-{search}"] = content
    return write_tasks(folder, tasks)


def write_real_shape_beam_tasks(folder: Path, model: Path, prompt: str) -> list[Path]:
    tasks = {
        f"beams-{name}": task(model, "bfloat16", prompt, 7, max_new_tokens=6, **_SEARCHES[name])
        for name in ("greedy", "sampled")
    }
    return write_tasks(folder, tasks)
