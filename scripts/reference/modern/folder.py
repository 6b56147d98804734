"""Writes a model as it would be published."""

from pathlib import Path

from safetensors.torch import load_file, save_file

from reference.checkpoint import write_model
from reference.modern.shapes import MODERN

# These families are published with a tensor for each expert: the block's name, then gate, up, down.
_SEPARATE_EXPERTS = {
    "mixtral": ("block_sparse_moe", ("w1", "w3", "w2")),
    "qwen3-moe": ("mlp", ("gate_proj", "up_proj", "down_proj")),
}


def separate_experts(folder: Path, model: str = "qwen3-moe") -> None:
    """Stores the experts as that model's are published."""
    if model not in _SEPARATE_EXPERTS:
        return
    path, (block, parts) = folder / "model.safetensors", _SEPARATE_EXPERTS[model]
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        stem = name.removesuffix("gate_up_proj")
        stacks = (*tensors.pop(name).chunk(2, dim=1), tensors.pop(f"{stem}down_proj"))
        for part, stack in zip(parts, stacks, strict=True):
            tensors |= {f"{stem}{n}.{part}.weight": one.clone() for n, one in enumerate(stack)}
    renamed = {name.replace(".mlp.", f".{block}."): tensor for name, tensor in tensors.items()}
    save_file(renamed, path, metadata={"format": "pt"})


def write_modern_model(folder: Path, name: str) -> None:
    write_model(folder, MODERN[name])
    separate_experts(folder, name)
