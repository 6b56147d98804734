"""Usage: python -m reference.images FOLDER"""

import base64
import hashlib
import io
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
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


def _as_displayed(file: bytes) -> Json:
    """Upright, with 8 bits, on white."""
    image: Image.Image = Image.open(io.BytesIO(file))
    clear = image.info.get("transparency")
    # Pillow compares a PNG's clear colour with samples that it has already rescaled.
    depth = file[24] if image.format == "PNG" else 8
    if image.mode.startswith("I"):
        deep = np.asarray(image)
        alpha = np.where(deep == clear, 0, 255)
        image = Image.fromarray(np.dstack([deep >> 8, alpha]).astype(np.uint8), "LA")
    elif image.mode == "L" and clear is not None:
        image.info["transparency"] = clear * 255 // (2**depth - 1)
    elif image.mode == "RGB" and clear is not None and depth == 16:
        low: Any = Image.open(io.BytesIO(file))
        low.tile = [(*tile[:3], "RGB;16L") for tile in low.tile]
        deep = np.asarray(image).astype(np.uint16) << 8 | np.asarray(low)
        image.putalpha(Image.fromarray((deep != clear).any(axis=2)))
        del image.info["transparency"]
    image = (ImageOps.exif_transpose(image) or image).convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return _summary(np.asarray(page))


def _decoded(name: str, file: bytes) -> Json:
    text = base64.b64encode(file).decode()
    return {
        "name": name,
        "base64": text,
        "displayed": _as_displayed(file),
        "pillow": _summary(np.asarray(load_image(text))),
        "stock": _as_stock(text),
    }


def main(folder: Path) -> None:
    decoded = [_decoded(name, file) for name, file in files.every_kind()]
    tasks = processors.cases(folder / "models")
    write_json(folder / "expected.json", {"files": decoded, "tasks": tasks})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
