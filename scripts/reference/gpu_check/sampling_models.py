"""Writes the models that only the sampling sections run."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from reference.checkpoint import random_tensor, write_model
from reference.files import read_json, write_json
from reference.shapes import TINY, Json
from reference.vision import folder as vision_folder
from reference.vision.models import MODELS

# Qwen3.5-2B's, with fewer layers and tokens.
_REAL_TEXT: Json = {
    "vocab_size": 16384,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_REAL_TOWER: Json = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "out_hidden_size": 2048,
    "num_position_embeddings": 2304,
}


def _write_seeing(folder: Path, device: str) -> None:
    model = MODELS["qwen3-5"]
    if device == "cuda":
        text, tower = model.config["text_config"], model.config["vision_config"]
        real = {"text_config": text | _REAL_TEXT, "vision_config": tower | _REAL_TOWER}
        model = replace(model, config=model.config | real)
    vision_folder.write_model(folder, model)


def _closest_call(device: str) -> tuple[float, float, float, float]:
    """A penalty, and a logit that the CPU divides into another bfloat16. Then both quotients: the
    CPU's and the device's, which differ if they can."""
    logits = torch.arange(8, 16, 1 / 16)
    calls = [
        (penalty, logit.item(), on_cpu.item(), on_device.item())
        for penalty in (1.1, 1.05, 1.15, 1.2, 1.3)
        for logit, on_cpu, on_device in zip(
            logits, logits / penalty, (logits.to(device) / penalty).cpu(), strict=True
        )
        if on_cpu == on_cpu.bfloat16()
    ]
    return max(calls, key=lambda call: call[2] != call[3])


def _write_close_call(folder: Path, device: str) -> None:
    """Its logits are constants, and the last bit of the penalised `a` decides the first token."""
    penalty, logit, on_cpu, on_device = _closest_call(device)
    write_model(folder, replace(TINY["llama"], generation={"repetition_penalty": penalty}))
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        tensor.fill_(name in ("model.embed_tokens.weight", "model.norm.weight"))
    # A tie goes to the lower token.
    rival = "z" if on_device < on_cpu else "Z"
    tensors["lm_head.weight"][[ord("a"), ord(rival)], 0] = torch.tensor([logit, on_cpu])
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _write_with_tower(folder: Path, decoder: Path) -> None:
    """A Qwen3-VL of the decoder's own weights, since on one rank only an image brings host
    sampling."""
    model, text = MODELS["qwen3-vl"], read_json(decoder / "config.json")
    del text["architectures"], text["model_type"]
    tower = model.config["vision_config"] | {"out_hidden_size": text["hidden_size"]}
    changes = {"text_config": text, "vision_config": tower, "tie_word_embeddings": False}
    vision_folder.write_all_but_weights(folder, replace(model, config=model.config | changes))
    factory: Any = AutoModelForImageTextToText
    with torch.device("meta"):
        parameters = factory.from_config(AutoConfig.from_pretrained(folder)).named_parameters()
    tensors = {
        name: random_tensor(name, parameter.shape, torch.bfloat16, "cpu")
        for name, parameter in parameters
        if ".visual." in name
    }
    save_file(tensors, folder / "tower.safetensors", metadata={"format": "pt"})
    for path in decoder.glob("*.safetensors"):
        (folder / f"decoder-{path.name}").symlink_to(path)
    files = {name: path.name for path in folder.glob("*.safetensors") for name in load_file(path)}
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--add-tower-to", type=Path, metavar="DECODER", help="write only that")
    args = parser.parse_args()
    if args.add_tower_to:
        _write_with_tower(args.folder, args.add_tower_to)
    else:
        _write_seeing(args.folder / "seeing", args.device)
        _write_close_call(args.folder / "close-call", args.device)


if __name__ == "__main__":
    main()
