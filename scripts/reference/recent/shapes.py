"""The configurations. Every width is a multiple of 32, so that any matrix can be quantised."""

from dataclasses import replace

from reference.modern.shapes import hybrid
from reference.shapes import PAD, SLIDING_WINDOW, Json, tiny
from reference.vision.models import IMAGE_TOKEN, MODELS

# To Gemma 4 it stands for audio.
PLACEHOLDER = "~"

_WIDTHS = {"intermediate_size": 192, "head_dim": 32, "pad_token_id": PAD}
# No expert's matrix is square, even with its gate and `up` joined.
_EXPERT_WIDTH = 96
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": _EXPERT_WIDTH}
# Every task passes it.
_ORIGINAL_POSITIONS = 32
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 16.0,
    "original_max_position_embeddings": _ORIGINAL_POSITIONS,
}


def _text(family: str, model_type: str, **changes: object) -> Json:
    config = tiny(family, model_type=model_type) | _WIDTHS | changes
    del config["rope_theta"]
    return config


def _gemma4(family: str, model_type: str, **changes: object) -> Json:
    config = _text(
        family,
        model_type,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=SLIDING_WINDOW,
        global_head_dim=64,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=6.0,
        tie_word_embeddings=True,
    )
    return config | changes


def _with_tower(family: str, text: Json, **more: object) -> Json:
    return {
        "architectures": [f"{family}ForConditionalGeneration"],
        "model_type": family.lower(),
        "torch_dtype": "float32",
        "text_config": {key: value for key, value in text.items() if key != "architectures"},
        "tie_word_embeddings": text["tie_word_embeddings"],
        **more,
    }


_PIXTRAL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 16,
    "image_size": 32,
    "patch_size": 4,
}

CONFIGS = {
    "gpt-oss": _text(
        "GptOss",
        "gpt_oss",
        num_hidden_layers=4,
        head_dim=64,
        num_key_value_heads=2,
        intermediate_size=_EXPERT_WIDTH,
        num_local_experts=8,
        num_experts_per_tok=3,
        sliding_window=SLIDING_WINDOW,
        rope_parameters=_YARN | {"truncate": False},
    ),
    # It has the published sizes of heads, for which attention takes other kernels.
    "gemma4": _with_tower(
        "Gemma4",
        _gemma4(
            "Gemma4",
            "gemma4_text",
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=256,
            global_head_dim=512,
            num_global_key_value_heads=1,
        ),
        audio_token_id=ord(PLACEHOLDER),
    ),
    "gemma4-moe": _gemma4(
        "Gemma4",
        "gemma4_text",
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=3,
        moe_intermediate_size=_EXPERT_WIDTH,
    ),
    "gemma4-unified": _gemma4("Gemma4Unified", "gemma4_unified_text", attention_k_eq_v=False),
    "qwen3-next": hybrid(
        "Qwen3Next",
        "qwen3_next",
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
        intermediate_size=192,
        shared_expert_intermediate_size=64,
        mlp_only_layers=[1],
        **_EXPERTS,
    ),
    "glm4-moe": _text(
        "Glm4Moe",
        "glm4_moe",
        attention_bias=True,
        use_qk_norm=True,
        n_routed_experts=12,
        n_group=4,
        topk_group=2,
        num_experts_per_tok=3,
        n_shared_experts=2,
        moe_intermediate_size=_EXPERT_WIDTH,
        routed_scaling_factor=2.5,
    ),
    "ministral3": _text(
        "Ministral3", "ministral3", rope_parameters=_YARN | {"llama_4_scaling_beta": 0.3}
    ),
    "mistral3": _with_tower(
        "Mistral3",
        _text("Mistral", "mistral", sliding_window=None),
        vision_config=_PIXTRAL,
        # The default is this tokenizer's newline.
        image_token_index=IMAGE_TOKEN,
    ),
}

_QWEN3_VL = MODELS["qwen3-vl"]
QWEN3_VL_MOE = replace(
    _QWEN3_VL,
    config=_QWEN3_VL.config
    | {
        "architectures": ["Qwen3VLMoeForConditionalGeneration"],
        "model_type": "qwen3_vl_moe",
        "tie_word_embeddings": False,
        "text_config": _QWEN3_VL.config["text_config"]
        | _EXPERTS
        | {"intermediate_size": 192, "mlp_only_layers": [1]},
    },
    has_tp_plan=True,
)

NAMES = (*CONFIGS, "qwen3-vl-moe")
# The first has no plan, and the second has layers with one KV head.
WITHOUT_TENSOR_PARALLEL = ("gpt-oss", "gemma4")
# It is saved with `per_layer_config`, which transformers 5.14 ignores.
ONLY_FOR_5_19 = "gemma4-unified"
