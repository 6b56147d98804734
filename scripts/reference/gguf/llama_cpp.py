"""llama.cpp's converter, its programs, and its `gguf` package."""

import hashlib
import importlib
import logging
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from reference.shapes import Json

TYPES_OF_256 = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
QUANTIZED_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", *TYPES_OF_256]


class LlamaCpp:
    def __init__(self, source: Path, programs: Path) -> None:
        self.source, self._programs = source, programs
        sys.path[:0] = [str(source), str(source / "gguf-py")]
        self.gguf: Any = importlib.import_module("gguf")
        self.conversion: Any = importlib.import_module("conversion.base")
        logging.disable(logging.WARNING)

    def convert(self, model: Path, file: Path, kind: str, *options: str) -> None:
        arguments = ["convert", str(model), "--outfile", str(file), "--outtype", kind.lower()]
        with mock.patch.object(sys, "argv", [*arguments, *options]):
            importlib.import_module("convert_hf_to_gguf").main()

    def convert_tiny(self, model: Path, file: Path, kind: str, *options: str) -> None:
        """The converter knows pre-tokenizers by a checksum. Without merges, any will do."""
        text_model, gemma = self.conversion.TextModel, importlib.import_module("conversion.gemma")
        with (
            mock.patch.object(text_model, "get_vocab_base_pre", lambda *_: "gpt-2"),
            # These two would look for their own tokens.
            mock.patch.object(text_model, "_set_vocab_glm", text_model._set_vocab_gpt2),
            mock.patch.object(gemma.Gemma4Model, "set_vocab", text_model._set_vocab_gpt2),
        ):
            self.convert(model, file, kind, *options)

    def joined_inputs(self) -> AbstractContextManager[object]:
        """Converts Qwen3-Next as the first releases did, which left `in_proj_qkvz` whole."""
        family = importlib.import_module("conversion.qwen").Qwen3NextModel
        usual = family.modify_tensors

        def modify(converter: Any, tensor: Any, name: str, block: int | None) -> Any:
            if "in_proj_qkvz" in name:
                return [(f"blk.{block}.ssm_in.weight", tensor)]
            return usual(converter, tensor, name, block)

        return mock.patch.object(family, "modify_tensors", modify)

    def quantize(self, floats: Path, file: Path, kind: str, *options: str) -> None:
        self._run("llama-quantize", *options, floats, file, kind)

    def split(self, file: Path, tensors: int) -> list[Path]:
        """Replaces the file with parts of so many tensors."""
        self._run(
            "llama-gguf-split", "--split-max-tensors", str(tensors), file, file.with_suffix("")
        )
        file.unlink()
        return sorted(file.parent.glob(f"{file.stem}-*-of-*.gguf"))

    def tensors(self, files: list[Path]) -> Iterator[tuple[Path, Any, NDArray[np.float32]]]:
        """Each tensor's file, its entry, and the values that the `gguf` package gives it."""
        for file in files:
            for tensor in self.gguf.GGUFReader(file).tensors:
                yield file, tensor, self.gguf.dequantize(tensor.data, tensor.tensor_type)

    def _run(self, program: str, *arguments: str | Path) -> None:
        done = subprocess.run([self._programs / program, *arguments], capture_output=True)
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")


def tensor_digest(file: Path, tensor: Any, values: NDArray[np.float32]) -> Json:
    """Where a tensor lies, and the checksum of its values as float32."""
    depth = int(tensor.shape[0])
    return {
        "name": tensor.name,
        "file": file.name,
        "offset": int(tensor.data_offset),
        "type": int(tensor.tensor_type),
        "shape": [values.size // depth, depth],
        "sha256": hashlib.sha256(np.ascontiguousarray(values, np.float32).data).hexdigest(),
    }
