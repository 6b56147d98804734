"""The networks' configurations, tiny and at full size."""

from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    encoders: list[Config]
    unet: Config
    vae: Config
    checker: Config | None = None

    @property
    def is_xl(self) -> bool:
        return len(self.encoders) == 2


def _clip(width: int, layers: int, heads: int, activation: str = "quick_gelu") -> Config:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "projection_dim": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "hidden_act": activation,
    }


def _unet(channels: list[int], attends: list[bool], context: int, **others: object) -> Config:
    kinds = ["CrossAttn" if level else "" for level in attends]
    return {
        "sample_size": 64,
        "block_out_channels": channels,
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
        "cross_attention_dim": context,
        **others,
    }


def _xl(pooled: int, time: int, heads: list[int], depths: list[int]) -> Config:
    return {
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": time,
        "projection_class_embeddings_input_dim": pooled + 6 * time,
        "attention_head_dim": heads,
        "transformer_layers_per_block": depths,
    }


def _vae(channels: list[int], scaling: float, **others: object) -> Config:
    return {
        "sample_size": 512,
        "block_out_channels": channels,
        "down_block_types": ["DownEncoderBlock2D"] * len(channels),
        "up_block_types": ["UpDecoderBlock2D"] * len(channels),
        "scaling_factor": scaling,
        **others,
    }


_SMALL = {"layers_per_block": 1, "norm_num_groups": 4}

TINY = {
    "sd15": Shape(
        [_clip(32, 2, 4)],
        _unet([16, 32, 32], [True, True, False], 32, attention_head_dim=2, **_SMALL),
        _vae([8, 8, 16, 16], 0.18215, **_SMALL),
        {**_clip(32, 2, 4), "image_size": 28, "patch_size": 14},
    ),
    "sdxl": Shape(
        [_clip(16, 2, 2), _clip(32, 3, 4, "gelu")],
        _unet([16, 32, 32], [False, True, True], 48, **_xl(32, 8, [1, 2, 4], [1, 1, 2]), **_SMALL),
        _vae([8, 8, 16, 16], 0.13025, **_SMALL),
    ),
}

FULL = {
    "sd15": Shape(
        [_clip(768, 12, 12)],
        _unet([320, 640, 1280, 1280], [True, True, True, False], 768),
        _vae([128, 256, 512, 512], 0.18215, layers_per_block=2),
    ),
    "sdxl": Shape(
        [_clip(768, 12, 12), _clip(1280, 32, 20, "gelu")],
        _unet(
            [320, 640, 1280], [False, True, True], 2048, **_xl(1280, 256, [5, 10, 20], [1, 2, 10])
        ),
        _vae([128, 256, 512, 512], 0.13025, layers_per_block=2),
    ),
}
