"""The models' configurations, and those of their processors."""

from dataclasses import dataclass, field

from reference.shapes import END, PAD, START, STOP, Json

VOCAB = 320
# A model's own special tokens count from here, and the image token is the first.
IMAGE_TOKEN = STOP + 1


@dataclass(frozen=True)
class Model:
    config: Json
    image_processor: Json
    special_tokens: list[str]
    # What the chat template writes for an image.
    placeholder: str
    processor: Json = field(default_factory=dict)
    has_tp_plan: bool = True
    # What the processor asks the tokenizer for, such as `boi_token`.
    named_tokens: Json = field(default_factory=dict)

    @property
    def vocab(self) -> int:
        return int(self.config.get("text_config", self.config)["vocab_size"])


TEXT: Json = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 208,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "bos_token_id": START,
    "eos_token_id": END,
}
COLOURS = {"image_mean": [0.48, 0.45, 0.41], "image_std": [0.27, 0.26, 0.28]}


def _tiled(
    family: str, tile: int, merge: int, patch: int = 4, across: int = 2, **vision: object
) -> Model:
    """`across` is how many tiles an image's longer side becomes."""
    config = {
        "architectures": [f"{family}ForConditionalGeneration"],
        "model_type": family.lower(),
        "dtype": "float32",
        "image_token_id": IMAGE_TOKEN,
        "pad_token_id": PAD,
        "scale_factor": merge,
        "text_config": {**TEXT, "model_type": "llama"},
        "vision_config": {
            "hidden_size": 48,
            "intermediate_size": 88,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": tile,
            "patch_size": patch,
            **vision,
        },
    }
    image_processor = {
        "image_processor_type": f"{family}ImageProcessor",
        "processor_class": f"{family}Processor",
        "size": {"longest_edge": across * tile},
        "max_image_size": {"longest_edge": tile},
        # Bicubic, since the pinned torchvision lacks the usual Lanczos filter.
        "resample": 3,
        **COLOURS,
    }
    places = range(1, across + 1)
    tokens = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokens += [f"<row_{row}_col_{column}>" for row in places for column in places]
    processor = {
        "processor_class": f"{family}Processor",
        "image_seq_len": (tile // patch // merge) ** 2,
    }
    return Model(config, image_processor, tokens, "<image>", processor)


def _qwen(
    model_type: str, family: str, text: Json, vision: Json, has_tp_plan: bool = True
) -> Model:
    patch = 6
    config = {
        "architectures": [f"{family}ForConditionalGeneration"],
        "model_type": model_type,
        "dtype": "float32",
        "image_token_id": IMAGE_TOKEN,
        "video_token_id": IMAGE_TOKEN + 1,
        "vision_start_token_id": IMAGE_TOKEN + 2,
        "vision_end_token_id": IMAGE_TOKEN + 3,
        "vision_config": {
            "depth": 3,
            "hidden_size": 48,
            "intermediate_size": 88,
            "num_heads": 2,
            "out_hidden_size": TEXT["hidden_size"],
            "patch_size": patch,
            **vision,
        },
        **text,
    }
    image_processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2_5_VLProcessor" if family == "Qwen2_5_VL" else "Qwen3VLProcessor",
        "size": {"shortest_edge": 24 * 24, "longest_edge": 400 * 400},
        "patch_size": patch,
        "temporal_patch_size": 2,
        "merge_size": 2,
        **COLOURS,
    }
    tokens = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    return Model(config, image_processor, tokens, placeholder, has_tp_plan=has_tp_plan)


def _interleaved(sections: list[int], **more: object) -> Json:
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_interleaved": True}
    return {"rope_parameters": {**rope, "mrope_section": sections, **more}}


_HYBRID: Json = {
    **TEXT,
    **_interleaved([3, 3, 2], partial_rotary_factor=0.5),
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_SPARSE: Json = {
    **{key: value for key, value in _HYBRID.items() if key != "intermediate_size"},
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 64,
}

MODELS = {
    "idefics3": _tiled("Idefics3", tile=32, merge=2),
    # Patches leave a tile's last pixels over, and a ninth is no exact fraction in any dtype.
    "smolvlm": _tiled("SmolVLM", tile=38, merge=3, hidden_act="gelu", layer_norm_eps=1e-5),
    # As published, with the decoder's settings at the top level. A window is three tokens wide.
    "qwen2-5-vl": _qwen(
        "qwen2_5_vl",
        "Qwen2_5_VL",
        {**TEXT, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
        {"window_size": 36, "fullatt_block_indexes": [1]},
    ),
    "qwen3-vl": _qwen(
        "qwen3_vl",
        "Qwen3VL",
        {
            "text_config": {**TEXT, **_interleaved([6, 5, 5]), "head_dim": 32},
            "tie_word_embeddings": True,
        },
        {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 2]},
        has_tp_plan=False,
    ),
    # The model's dtype overrules the tower's.
    "qwen3-5": _qwen(
        "qwen3_5",
        "Qwen3_5",
        {"text_config": _HYBRID},
        {"num_position_embeddings": 144, "dtype": "bfloat16"},
    ),
    "qwen3-5-moe": _qwen(
        "qwen3_5_moe", "Qwen3_5Moe", {"text_config": _SPARSE}, {"num_position_embeddings": 36}
    ),
}

# Its pictures are as large as SmolVLM's own, for the tests of memory. It has no tasks.
FULL_TILES = _tiled("SmolVLM", tile=512, merge=4, patch=64, across=4)
