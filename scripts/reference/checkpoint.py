"""Writes models with random weights as ordinary model folders."""

import argparse
import math
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from reference.files import write_json
from reference.shapes import END, SHAPES, START, Shape
from reference.tokenizer import write_tokenizer

_FILE_BYTES = 2 * 10**9
# Drawing is slow on the CPU, so larger tensors repeat this many values. It is prime: rows differ.
_CPU_DRAWS = 1_000_003

Sizes = dict[str, torch.Size]


def build_model(folder: Path, device: str, dtype: torch.dtype) -> Any:
    """The model of a folder's `config.json`, with the library's initial weights."""
    factory: Any = AutoModelForCausalLM
    with torch.device(device):
        return factory.from_config(AutoConfig.from_pretrained(folder), dtype=dtype).eval()


def _mean_and_deviation(name: str, size: torch.Size) -> tuple[float, float]:
    """Keeps activations near 1, so float16 cannot overflow, and logits near 2."""
    if name.endswith(".bias"):
        return 0.0, 0.1
    # A slow decay, so that linear attention remembers the whole prompt.
    if name.endswith("A_log"):
        return -3.0, 1.0
    if len(size) == 1:
        return 1.0, 0.2
    gain = 2.0 if any(part in name for part in ("embed_tokens", "wte", "lm_head")) else 1.0
    is_convolution = len(size) > 3
    return 0.0, gain / math.sqrt(size[1:].numel() if is_convolution else size[-1])


def random_tensor(name: str, size: torch.Size, dtype: torch.dtype, device: str) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    count = size.numel()
    draws = min(count, _CPU_DRAWS) if device == "cpu" else count
    mean, deviation = _mean_and_deviation(name, size)
    values = torch.empty(draws, device=device).normal_(mean, deviation, generator=generator)
    return values.to(dtype).repeat(math.ceil(count / draws))[:count].view(size).cpu()


def _split_into_files(sizes: Sizes, dtype: torch.dtype) -> list[Sizes]:
    files: list[Sizes] = [{}]
    for name, size in sizes.items():
        held = sum(other.numel() for other in files[-1].values())
        if held and (held + size.numel()) * dtype.itemsize > _FILE_BYTES:
            files.append({})
        files[-1][name] = size
    return files


def _write_weights(folder: Path, dtype: torch.dtype, device: str) -> None:
    model = build_model(folder, "meta", dtype)
    sizes = {name: parameter.shape for name, parameter in model.named_parameters()}
    write_random_files(folder, sizes, dtype, device)


def write_random_files(folder: Path, sizes: Sizes, dtype: torch.dtype, device: str) -> None:
    files = _split_into_files(sizes, dtype)
    weight_map: dict[str, str] = {}
    for number, held in enumerate(files, start=1):
        part = f"-{number:05}-of-{len(files):05}" if len(files) > 1 else ""
        path = folder / f"model{part}.safetensors"
        tensors = {name: random_tensor(name, size, dtype, device) for name, size in held.items()}
        save_file(tensors, path, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(held, path.name)
    if len(files) > 1:
        total = sum(size.numel() for size in sizes.values()) * dtype.itemsize
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)


def write_model(folder: Path, shape: Shape, device: str = "cpu") -> None:
    write_json(folder / "config.json", shape.config)
    generation = {"bos_token_id": START, "eos_token_id": END, **shape.generation}
    write_json(folder / "generation_config.json", generation)
    write_tokenizer(folder, shape.config["vocab_size"], shape.adds_start_token)
    _write_weights(folder, getattr(torch, shape.config["torch_dtype"]), device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="each model becomes a folder in here")
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--layers", type=int, help="instead of the shape's own number")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where to draw")
    args = parser.parse_args()
    for name in args.shapes:
        shape = SHAPES[name]
        if args.layers:
            key = "n_layer" if "n_layer" in shape.config else "num_hidden_layers"
            shape = replace(shape, config={**shape.config, key: args.layers})
        write_model(args.folder / name, shape, args.device)


if __name__ == "__main__":
    main()
