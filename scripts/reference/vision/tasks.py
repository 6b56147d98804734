"""The tasks that the models are compared on."""

import base64
import io
import random
from pathlib import Path

from PIL import Image

from reference.shapes import Json
from reference.tasks import DTYPES, FILTERS, task, write_tasks


def image(width: int, height: int, seed: int = 0) -> Json:
    """Noise, in which no patch can stand in for another."""
    pixels = random.Random(width + seed).randbytes(3 * width * height)
    file = io.BytesIO()
    Image.frombytes("RGB", (width, height), pixels).save(file, "PNG")
    return {"type": "image", "base64": base64.b64encode(file.getvalue()).decode()}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


# Neither fills whole windows. The wide one makes one row of tiles, and the tall one two.
_WIDE, _TALL = image(86, 40), image(57, 75)
_ONE = [_WIDE, _text("What is it?")]
_TWO = [_text("Is "), _TALL, _text(" like "), _WIDE, _text("?")]
_DRAW: Json = {**FILTERS, "num_return_sequences": 2}

_Tasks = dict[str, tuple[str | list[Json], Json]]
_TASKS: _Tasks = {
    "greedy-text": ("Name a river.", {}),
    "greedy-one-image": (_ONE, {}),
    "greedy-two-images": (_TWO, {}),
    "sampled-rows": (_TWO, _DRAW),
    "beams": (_ONE, {"num_beams": 2}),
}

# With over 4,096 patches, whose heads a CPU rank takes in turn. It is slow, so one model has it.
_LARGE: _Tasks = {"greedy-large-image": ([image(396, 384)], {})}
# They follow each other with no text between: square, thin, and with the most tokens of Gemma 4.
_SHAPES: _Tasks = {
    "greedy-shapes": ([image(150, 150), image(158, 2), image(3, 140), image(120, 84)], {})
}
_MORE_TASKS = {"qwen3-vl": _LARGE, "gemma3": _SHAPES, "gemma4": _SHAPES, "mistral3": _SHAPES}


def write_model_tasks(folder: Path, model: Path) -> list[Path]:
    chosen = _TASKS | _MORE_TASKS.get(model.name, {})
    tasks = {
        f"{dtype}-{name}": {
            **task(model, dtype, "", 7, max_new_tokens=5, **generation),
            "messages": [{"role": "user", "content": content}],
        }
        for dtype in DTYPES
        for name, (content, generation) in chosen.items()
    }
    return write_tasks(folder, tasks)
