"""The models' configurations, and those of their processors."""

from reference.recent.shapes import QWEN3_VL_MOE
from reference.shapes import PAD, SLIDING_WINDOW, Json
from reference.vision.models import COLOURS, IMAGE_TOKEN, TEXT, Model

_TOWER: Json = {
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
# The window is shorter than a picture, whose later tokens are seen all the same.
_GEMMA_TEXT: Json = {
    **TEXT,
    "head_dim": 32,
    "pad_token_id": PAD,
    "sliding_window": SLIDING_WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    # transformers cannot split a vision model whose decoder ties the head.
    "tie_word_embeddings": False,
}


def _config(family: str, text: Json, vision: Json, **more: object) -> Json:
    return {
        "architectures": [f"{family}ForConditionalGeneration"],
        "model_type": family.lower(),
        "dtype": "float32",
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": _TOWER | vision,
        **more,
    }


def _classes(family: str) -> Json:
    return {
        "image_processor_type": f"{family}ImageProcessor",
        "processor_class": f"{family}Processor",
    }


def _gemma3() -> Model:
    """Patches leave the last pixels over, and an image has more tokens than a page."""
    side, tokens = 56, 81
    vision = {"image_size": side, "patch_size": 3, "vision_use_head": False}
    text = _GEMMA_TEXT | {"query_pre_attn_scalar": 24}
    named = {"image_token": "<soft>", "boi_token": "<image>", "eoi_token": "</image>"}
    return Model(
        _config("Gemma3", text, vision, image_token_index=IMAGE_TOKEN, mm_tokens_per_image=tokens),
        {**_classes("Gemma3"), "size": {"height": side, "width": side}},
        list(named.values()),
        named["boi_token"],
        {"processor_class": "Gemma3Processor", "image_seq_length": tokens},
        named_tokens=named,
    )


def _gemma4() -> Model:
    """Its checkpoint has an audio tower too."""
    patches = {"patch_size": 4, "pooling_kernel_size": 3}
    vision = {"head_dim": 24, "num_key_value_heads": 2, "position_embedding_size": 256}
    text = _GEMMA_TEXT | {
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
    }
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    names = ["image", "video", "audio", "boi", "eoi", "boa", "eoa"]
    named = {f"{name}_token": f"<|{name}|>" for name in names}
    config = _config(
        "Gemma4",
        text,
        {**patches, **vision, "standardize": True},
        audio_config=audio | {"output_proj_dims": 16},
        **{f"{name}_id": token for token, name in enumerate(list(named)[:3], start=IMAGE_TOKEN)},
    )
    image_processor = {**_classes("Gemma4"), **patches, "max_soft_tokens": 70}
    processor = {
        "processor_class": "Gemma4Processor",
        "image_processor": image_processor,
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
    }
    tokens = list(named.values())
    return Model(config, image_processor, tokens, tokens[0], processor, named_tokens=named)


def _mistral3() -> Model:
    """It scales the tasks' wide image down, and not their tall one."""
    text = {**TEXT, "model_type": "mistral", "sliding_window": None, "rms_norm_eps": 1e-4}
    vision = {"image_size": 80, "patch_size": 5, "hidden_act": "silu"}
    return Model(
        _config("Mistral3", text, vision, image_token_index=IMAGE_TOKEN),
        {
            **_classes("Pixtral"),
            **COLOURS,
            "size": {"longest_edge": 80},
            "patch_size": {"height": 5, "width": 5},
        },
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        {"processor_class": "PixtralProcessor", "patch_size": 5, "spatial_merge_size": 2},
    )


MODELS = {
    "gemma3": _gemma3(),
    "gemma4": _gemma4(),
    "mistral3": _mistral3(),
    "qwen3-vl-moe": QWEN3_VL_MOE,
}
