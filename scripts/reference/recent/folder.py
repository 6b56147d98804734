"""Writes a model as it would be published."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from reference.checkpoint import random_tensor
from reference.files import write_json
from reference.modern.folder import separate_experts
from reference.recent.shapes import CONFIGS, ONLY_FOR_5_19, QWEN3_VL_MOE
from reference.shapes import END, START, Json
from reference.tokenizer import write_tokenizer
from reference.vision.folder import write_all_but_weights

Tensors = dict[str, torch.Tensor]

# Factors on the usual random values, by the start of the model type and the end of a tensor's name.
_FACTORS = {
    # Some gates then pass the limit of the SwiGLU.
    "gpt_oss": {"experts.gate_up_proj": 4.0, "experts.down_proj": 0.1},
    # Its scores have no scale of their own.
    "gemma4": {"q_norm.weight": 0.125},
}


def random_weights(folder: Path) -> Tensors:
    """Every parameter and stored buffer of the folder's `config.json`, in float32."""
    config = AutoConfig.from_pretrained(folder)
    has_tower = hasattr(config, "text_config")
    factory: Any = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    with torch.device("meta"):
        model = factory.from_config(config)
    stored = model.state_dict()
    factors = next((it for key, it in _FACTORS.items() if config.model_type.startswith(key)), {})
    return {
        name: random_tensor(name, tensor.shape, torch.float32, "cpu")
        * next((factor for end, factor in factors.items() if name.endswith(end)), 1.0)
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if name in stored
    }


def _save(folder: Path, tensors: Tensors) -> None:
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _add_prediction_layer(folder: Path, layers: int) -> None:
    """GLM stores it as one more layer, which nothing may read."""
    tensors = load_file(folder / "model.safetensors")
    last, extra = f"model.layers.{layers - 1}.", f"model.layers.{layers}."
    copies = {name.replace(last, extra): it.clone() for name, it in tensors.items() if last in name}
    _save(folder, tensors | copies | {f"{extra}eh_proj.weight": torch.ones(4, 32)})


def _with_per_layer_config(config: Json) -> Json:
    """A Gemma 4 with its own values, as transformers 5.19 saves it."""
    saved = dict(config)
    sizes = {"head_dim": saved.pop("global_head_dim")}
    del saved["num_global_key_value_heads"]
    full = [layer for layer, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
    return saved | {"per_layer_config": {f"{layer:02}": sizes for layer in full}}


def _write_qwen3_vl_moe(folder: Path, config: Json) -> None:
    write_all_but_weights(folder, replace(QWEN3_VL_MOE, config=config))
    tensors = random_weights(folder)
    stacks = {name: it.mT.contiguous() for name, it in tensors.items() if ".experts." in name}
    _save(folder, tensors | stacks)


def write_recent_model(folder: Path, name: str, config: Json | None = None) -> None:
    """It may have another `config` than its usual one."""
    if name == "qwen3-vl-moe":
        _write_qwen3_vl_moe(folder, config or QWEN3_VL_MOE.config)
        return
    config = config or CONFIGS[name]
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"bos_token_id": START, "eos_token_id": END})
    write_tokenizer(folder, config.get("text_config", config)["vocab_size"], adds_start_token=False)
    _save(folder, random_weights(folder))
    if name in ("qwen3-next", "glm4-moe"):
        separate_experts(folder)
    if name == "glm4-moe":
        _add_prediction_layer(folder, config["num_hidden_layers"])
    if name == ONLY_FOR_5_19:
        write_json(folder / "config.json", _with_per_layer_config(config))
