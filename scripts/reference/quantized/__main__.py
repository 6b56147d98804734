"""Writes each case to `models/NAME`, and its values to `models/NAME-dequantized`.

`models/plain` is a model that is not quantised. `expected.json` lists the cases.
"""

import argparse
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from reference.checkpoint import write_model
from reference.files import read_json, write_json
from reference.modern.folder import separate_experts
from reference.quantized.cases import CASES, HYBRID, Case
from reference.quantized.encoders import Encoder
from reference.recent.folder import write_recent_model
from reference.shapes import END, Json, Shape

_WEIGHTS = "model.safetensors"
# Without an end token, every answer has decode steps.
_NO_END = {"suppress_tokens": [END]}
Tensors = dict[str, torch.Tensor]


def _encode(name: str, weight: torch.Tensor, encoder: Encoder) -> tuple[Tensors, torch.Tensor]:
    if weight.dim() == 3:
        experts = [encoder(expert) for expert in weight]
        stacks = {key: [it.tensors[key] for it in experts] for key in experts[0].tensors}
        tensors = {key.replace("weight", name): torch.stack(each) for key, each in stacks.items()}
        return tensors, torch.stack([expert.values for expert in experts])
    # GPT-2 stores its matrices transposed, and quantisers turn them round.
    is_transposed = ".c_" in name
    encoded = encoder(weight.T if is_transposed else weight)
    tensors = {name.removesuffix("weight") + key: it for key, it in encoded.tensors.items()}
    return tensors, encoded.values.T if is_transposed else encoded.values


def _update(path: Path, changes: Json) -> None:
    write_json(path, read_json(path) | changes)


def _write_case(folder: Path, case: Case) -> None:
    dequantized = Path(f"{folder}-dequantized")
    if case.base:
        write_recent_model(dequantized, case.base)
        _update(dequantized / "config.json", case.config)
    else:
        write_model(dequantized, Shape(case.config))
    _update(dequantized / "generation_config.json", _NO_END)
    if not case.stacks_experts:
        separate_experts(dequantized)
    shutil.copytree(dequantized, folder)
    plain = load_file(dequantized / _WEIGHTS)
    stored: dict[str, torch.Tensor] = {}
    for name, weight in plain.items():
        encoder = case.encoder_of(name.removesuffix(".weight"))
        if encoder and weight.dim() > 1:
            tensors, plain[name] = _encode(name, weight.float(), encoder)
            stored |= tensors
        else:
            stored[name] = weight
    for model, tensors in ((folder, stored), (dequantized, plain)):
        save_file({name: it.contiguous().clone() for name, it in tensors.items()}, model / _WEIGHTS)
    if case.settings_file:
        write_json(folder / case.settings_file, case.settings)
    else:
        _update(folder / "config.json", {"quantization_config": case.settings})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    args = parser.parse_args()
    torch.set_num_threads(1)
    models = args.folder / "models"
    write_model(models / "plain", Shape(HYBRID, _NO_END))
    for name in args.cases:
        _write_case(models / name, CASES[name])
    write_json(args.folder / "expected.json", args.cases)


if __name__ == "__main__":
    main()
