"""A tiny model for each format. Most have experts and dense layers, and many mix formats."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from reference.modern.shapes import hybrid
from reference.quantized.encoders import Encoder, Integers, fp8, gpt_oss_mxfp4, mxfp4, nvfp4
from reference.shapes import TINY, Json, tiny

# Groups of 128 do not divide the feed-forward layers, and three ranks divide nothing.
_WIDTHS = {"hidden_size": 256, "intermediate_size": 320, "torch_dtype": "bfloat16"}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192, **_WIDTHS}
_HALF = {"torch_dtype": "float16"}
_MOE = tiny("Qwen3Moe", model_type="qwen3_moe", head_dim=32, mlp_only_layers=[1], **_EXPERTS)
HYBRID = hybrid("Qwen3_5Moe", "qwen3_5_moe_text", shared_expert_intermediate_size=192, **_EXPERTS)

# The matrices of a layer that quantisers convert.
_USUAL = r".*(_proj|in_proj_qkv|in_proj_z)$"
_UNUSUAL = ["mlp.gate", "shared_expert_gate", "in_proj_a", "in_proj_b"]


@dataclass(frozen=True)
class Case:
    config: Json
    settings: Json
    # By a module's name. `None` leaves it as it is.
    encoder_of: Callable[[str], Encoder | None]
    # Where the settings are, if not in `config.json`.
    settings_file: str | None = None
    stacks_experts: bool = False
    # The model of `reference.recent` to start from. `config` then has only what to change in it.
    base: str | None = None


def _first_match(encoders: dict[str, Encoder | None]) -> Callable[[str], Encoder | None]:
    return lambda name: next((it for key, it in encoders.items() if re.match(key, name)), None)


def _in_layer(layer: int, modules: str = _USUAL) -> str:
    return rf"model\.layers\.{layer}\.{modules}"


def _integer_group(integers: Integers, is_packed: bool = True) -> tuple[Json, Encoder]:
    weights: Json = {"type": "int", "num_bits": integers.bits, "symmetric": integers.is_symmetric}
    weights["strategy"] = "channel"
    if integers.group_size > 0:
        weights |= {"strategy": "group", "group_size": integers.group_size}
    weights["actorder"] = "group" if integers.shuffled_by else None
    if is_packed:
        return {"format": "pack-quantized", "weights": weights}, integers.pack_quantized
    return {"format": "int-quantized", "weights": weights}, integers.int_quantized


def _fp8_group(strategy: str, rows: int | None, columns: int | None) -> tuple[Json, Encoder]:
    weights: Json = {"type": "float", "num_bits": 8, "strategy": strategy}
    weights["block_structure"] = [rows, columns] if columns else None
    encoder = fp8(rows, columns, dtype=torch.bfloat16)
    return {"format": "float-quantized", "weights": weights}, encoder


def _nvfp4_group() -> tuple[Json, Encoder]:
    weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    return {"format": "nvfp4-pack-quantized", "weights": weights}, nvfp4(is_modelopt=False)


def _mxfp4_group() -> tuple[Json, Encoder]:
    weights = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
    return {"format": "mxfp4-pack-quantized", "weights": weights}, mxfp4


def _compressed_tensors(ignored: str, groups: dict[str, tuple[Json, Encoder]]) -> Case:
    settings = {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "ignore": [f"re:{ignored}"],
        "config_groups": {
            f"group_{number}": {**group, "targets": [f"re:{pattern}"]}
            for number, (pattern, (group, _)) in enumerate(groups.items())
        },
    }
    encoders = {pattern: encoder for pattern, (_, encoder) in groups.items()}
    return Case(HYBRID, settings, _first_match({ignored: None, **encoders}))


def _modelopt() -> Case:
    """As NVIDIA publishes Qwen3.6: FP8 for attention, and NVFP4 for the rest."""
    mixers = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]
    mixers += ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.out_proj"]
    algorithms = {"lm_head": "NVFP4"}
    for layer in range(HYBRID["num_hidden_layers"]):
        own = dict.fromkeys(mixers, "FP8")
        own |= dict.fromkeys(["mlp.experts", "mlp.shared_expert"], "NVFP4")
        algorithms |= {f"model.layers.{layer}.{name}": value for name, value in own.items()}
    layers = {name: {"quant_algo": value} for name, value in algorithms.items()}
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    encoders = {f".*attn{_USUAL}": fp8(None, None), f"lm_head|{_USUAL}": nvfp4(is_modelopt=True)}
    return Case(HYBRID, settings, _first_match({**encoders}), "hf_quant_config.json")


def _in_activation_order(name: str) -> Encoder | None:
    """Matrices with one input share their order, except in the last layer."""
    shared = name if ".layers.2." in name else name.rpartition(".")[0]
    return Integers(4, 32, False, shared).gptq if re.match(_USUAL, name) else None


_BLOCK_FP8 = {
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": _UNUSUAL,
}

CASES = {
    "fp8-block": Case(_MOE, _BLOCK_FP8, _first_match({_USUAL: fp8(128, 128, "weight_scale_inv")})),
    "fp8-stacked": Case(
        HYBRID,
        _BLOCK_FP8,
        _first_match({_USUAL: fp8(128, 128, "weight_scale_inv")}),
        stacks_experts=True,
    ),
    "modelopt": _modelopt(),
    "compressed-integers": _compressed_tensors(
        _in_layer(2, r"self_attn\.k_proj"),
        {
            _in_layer(0): _integer_group(Integers()),
            _in_layer(1, r".*(_proj|in_proj_\w+|gate)$"): _integer_group(Integers(4, 32, False)),
            _in_layer(2): _integer_group(Integers(4, 64, False, "any order")),
            _in_layer(3): _integer_group(Integers(8, -1), is_packed=False),
            "lm_head": _integer_group(Integers(8, 128, False)),
            "model.embed_tokens": _integer_group(Integers(8, -1)),
        },
    ),
    "compressed-floats": _compressed_tensors(
        _in_layer(3, ".*up_proj"),
        {
            _in_layer(0): _fp8_group("channel", 1, None),
            _in_layer(1): _nvfp4_group(),
            _in_layer(2, ".*(v|up)_proj"): _nvfp4_group(),
            _in_layer(2): _fp8_group("block", 128, 128),
            _in_layer(3): _fp8_group("tensor", None, None),
        },
    ),
    "awq": Case(
        _MOE | _HALF,
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True},
        _first_match({_USUAL: Integers(4, 64, False).awq}),
    ),
    "gptq": Case(
        _MOE | _HALF,
        {"quant_method": "gptq", "dynamic": {".*down_proj": {"bits": 8}, ".*o_proj": {"bits": 3}}},
        _first_match(
            {".*down_proj": Integers(8).gptq, ".*o_proj": Integers(3).gptq, _USUAL: Integers().gptq}
        ),
    ),
    "gptq-desc-act": Case(
        _MOE | _HALF,
        {"quant_method": "gptq", "group_size": 32, "sym": False, "desc_act": True},
        _in_activation_order,
    ),
    "gptq-gpt2": Case(
        TINY["gpt2"].config | _HALF,
        {"bits": 3, "group_size": -1, "sym": False, "desc_act": False},
        _first_match({r".*\.c_": Integers(3, -1, False).gptq}),
        "quantize_config.json",
    ),
    "auto-round-phi3": Case(
        tiny("Phi3", pad_token_id=None, **_WIDTHS),
        {
            "quant_method": "auto-round",
            "packing_format": "auto_round",
            "sym": False,
            "extra_config": {".*o_proj": {"bits": 2, "group_size": 16}},
        },
        _first_match(
            {".*o_proj": Integers(2, 16, False).gptq_v2, _USUAL: Integers(4, 128, False).gptq_v2}
        ),
    ),
    "mxfp4": Case(
        {},
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
        _first_match({r".*experts\.\w+_proj$": gpt_oss_mxfp4}),
        stacks_experts=True,
        base="gpt-oss",
    ),
    "fp8-transposed": Case(
        {},
        _BLOCK_FP8 | {"weight_block_size": [32, 32]},
        _first_match({f".*language_model{_USUAL}": fp8(32, 32, "weight_scale_inv")}),
        stacks_experts=True,
        base="qwen3-vl-moe",
    ),
    "fp8-static": Case(
        {},
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        _first_match({_USUAL: fp8(None, None, "weight_scale_inv", torch.bfloat16)}),
        base="ministral3",
    ),
    "compressed-gemma4": replace(
        _compressed_tensors(
            r".*router\.proj",
            {f".*experts{_USUAL}": _mxfp4_group(), _USUAL: _integer_group(Integers(4, 32))},
        ),
        config={"torch_dtype": "bfloat16"},
        base="gemma4-moe",
    ),
    "awq-qwen3-next": Case(
        _HALF,
        {"quant_method": "awq", "group_size": 32},
        _first_match({f".*in_proj_(qkvz|ba)|{_USUAL}": Integers(4, 32, False).awq}),
        base="qwen3-next",
    ),
}
