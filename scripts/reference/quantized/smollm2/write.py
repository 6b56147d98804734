"""Writes one format to FOLDER, and the package's own reading of it to FOLDER-dequantized."""

import importlib
import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

from reference.quantized.smollm2.common import WEIGHTS, Oracle, Tensors
from reference.quantized.smollm2.formats import FORMATS


def _dequantized(source: Path, folder: Path, oracle: Oracle) -> Tensors:
    stored: Tensors = {}
    for path in folder.glob("*.safetensors"):
        stored |= load_file(path)
    plain = {}
    for name in load_file(source / WEIGHTS):
        module = name.removesuffix("weight")
        own = {key.removeprefix(module): it for key, it in stored.items() if key.startswith(module)}
        plain[name] = oracle(own).contiguous() if module.endswith("_proj.") else stored[name]
    return plain


def main() -> None:
    source, folder = map(Path, sys.argv[1:])
    chosen = FORMATS[folder.name]
    writers = importlib.import_module(f"{__package__}.by_{chosen.package}")
    oracle = getattr(writers, chosen.function)(source, folder, **chosen.arguments)
    dequantized = Path(f"{folder}-dequantized")
    dequantized.mkdir()
    save_file(_dequantized(source, folder, oracle), dequantized / WEIGHTS)
    for path in source.glob("*.json"):
        for copy in (folder / path.name, dequantized / path.name):
            if not copy.exists():
                shutil.copyfile(path, copy)


if __name__ == "__main__":
    main()
