"""The sizes of three published models, each with a tiny one of its family for rehearsals."""

from reference.modern.shapes import MODERN
from reference.shapes import Json
from reference.vision.models import MODELS


def _decoder(vocab: int, hidden: int, layers: int, heads: int, positions: int) -> Json:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 4,
        "max_position_embeddings": positions,
        "rms_norm_eps": 1e-6,
    }


def _tower(depth: int, hidden: int, intermediate: int, patch: int, output: int) -> Json:
    return {
        "depth": depth,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_heads": 16,
        "patch_size": patch,
        "out_hidden_size": output,
    }


def _rope(theta: float, **more: object) -> Json:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **more}}


_EXPERTS: Json = {
    "model_type": "qwen3_moe",
    **_decoder(vocab=151_936, hidden=2048, layers=48, heads=32, positions=40_960),
    **_rope(1e6),
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_HYBRID: Json = {
    "model_type": "qwen3_5",
    "text_config": {
        **_decoder(vocab=248_320, hidden=5120, layers=64, heads=24, positions=262_144),
        **_rope(1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10]),
        "intermediate_size": 17_408,
        "head_dim": 256,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "vision_config": _tower(depth=27, hidden=1152, intermediate=4304, patch=16, output=5120),
}
_SEEING: Json = {
    "model_type": "qwen2_5_vl",
    "text_config": {
        **_decoder(vocab=152_064, hidden=3584, layers=28, heads=28, positions=128_000),
        **_rope(1e6, mrope_section=[16, 24, 24]),
        "intermediate_size": 18_944,
    },
    "vision_config": _tower(depth=32, hidden=1280, intermediate=3420, patch=14, output=3584),
}

# By device. The smallest comes first, so that a run that is cut short still has a figure.
CONFIGS: dict[str, dict[str, Json]] = {
    "qwen2.5-vl-7b": {"cuda": _SEEING, "cpu": MODELS["qwen2-5-vl"].config},
    "qwen3.5-27b": {"cuda": _HYBRID, "cpu": MODELS["qwen3-5"].config},
    "qwen3-30b-a3b": {"cuda": _EXPERTS, "cpu": MODERN["qwen3-moe"].config},
}
