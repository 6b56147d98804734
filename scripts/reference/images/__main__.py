"""Usage: python -m reference.images FOLDER"""

import base64
import hashlib
import sys
from pathlib import Path

import numpy as np
import torch
from transformers.image_utils import load_image, load_image_as_tensor

from reference.files import write_json
from reference.images import files, processors
from reference.shapes import Json


def _summary(rgb: np.ndarray) -> Json:
    return {"size": rgb.shape[:2], "pixels": hashlib.sha256(rgb.tobytes()).hexdigest()}


def _as_stock(text: str) -> Json | None:
    """`None` where a processor gets no picture of bytes."""
    try:
        image = load_image_as_tensor(text)
    except RuntimeError:
        return None
    is_picture = image.dtype == torch.uint8 and image.ndim == 3
    return _summary(image.permute(1, 2, 0).numpy()) if is_picture else None


def _decoded(name: str, file: bytes) -> Json:
    text = base64.b64encode(file).decode()
    upright = _summary(np.asarray(load_image(text)))
    return {"name": name, "base64": text, "upright": upright, "stock": _as_stock(text)}


def main(folder: Path) -> None:
    decoded = [_decoded(name, file) for name, file in files.every_kind()]
    tasks = processors.cases(folder / "models")
    write_json(folder / "expected.json", {"files": decoded, "tasks": tasks})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
