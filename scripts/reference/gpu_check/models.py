"""The random models that the sections run, each made once."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from reference.files import read_json, write_json
from reference.processes import module, run
from reference.shapes import HYBRID_LAYERS, QWEN3_1_7B, QWEN3_8B, REAL_HEADS, SHAPES, SMALL, TINY

_FEW_LAYERS = 3
_END_TOKEN_KEYS = {
    "config.json": "eos_token_id",
    "generation_config.json": "eos_token_id",
    "tokenizer_config.json": "eos_token",
}


class Models:
    def __init__(self, scratch: Path, logs: Path, device: str, timeout: float) -> None:
        self._scratch, self._logs, self._device, self._timeout = scratch, logs, device, timeout
        # On the CPU, which only rehearses the checks, a tiny shape stands in.
        self.shape = QWEN3_8B if device == "cuda" else "qwen3"
        self._locks: dict[str, threading.Lock] = {}
        self._made: set[str] = set()

    def tiny(self, name: str) -> Path:
        return self._make("tiny", list(TINY)) / name

    def real(self, layers: int = _FEW_LAYERS, drawn_on: str | None = None) -> Path:
        options = ["--layers", str(layers), "--device", drawn_on or self._device]
        return self._make(f"{layers}-layers", [self.shape, *options]) / self.shape

    def tied(self) -> Path:
        shape = QWEN3_1_7B if self._device == "cuda" else "llama-tied"
        options = ["--layers", str(_FEW_LAYERS), "--device", self._device]
        return self._make("tied", [shape, *options]) / shape

    def hybrid(self) -> Path:
        shape = HYBRID_LAYERS if self._device == "cuda" else self.shape
        return self._make(HYBRID_LAYERS, [shape, "--device", self._device]) / shape

    def small(self) -> Path:
        return self._make(SMALL, [SMALL]) / SMALL

    def real_heads(self) -> Path:
        return self._make(REAL_HEADS, [REAL_HEADS]) / REAL_HEADS

    def with_tasks(self, maker: str) -> Path:
        """The folder that a maker such as `reference.modern` fills."""
        return self._make(maker, ["--tasks-only"], f"reference.{maker}")

    def with_head(self, name: str) -> Path:
        return self._make("heads", [], "reference.vision.prediction_head") / f"{name}-head"

    def quantized(self, cases: Sequence[str]) -> Path:
        return self._make("quantized", cases, "reference.quantized") / "models"

    def whole(self) -> Path:
        """With every layer, and on disk: the kernel must not be writing it out during timings."""
        model = self.real(SHAPES[self.shape].config["num_hidden_layers"], "cpu")
        for path in model.glob("*.safetensors"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        return model

    def _make(
        self, name: str, arguments: Sequence[str], maker: str = "reference.checkpoint"
    ) -> Path:
        folder = self._scratch / name
        with self._locks.setdefault(name, threading.Lock()):
            if name not in self._made:
                command = module(maker, folder, *arguments)
                run(command, self._logs / f"models-{name}", self._timeout)
                self._made.add(name)
        return folder


def endless(model: Path, copy: Path) -> Path:
    """The same model with no end token, so that every answer runs to its full length."""
    copy.mkdir(parents=True)
    for path in model.iterdir():
        if key := _END_TOKEN_KEYS.get(path.name):
            write_json(copy / path.name, {**read_json(path), key: None})
        else:
            (copy / path.name).symlink_to(path)
    return copy
