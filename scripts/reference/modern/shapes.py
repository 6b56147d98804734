from reference.shapes import SLIDING_WINDOW, Json, Shape, tiny

# Every short task stays within it, and every long prompt is past it.
_ORIGINAL_POSITIONS = 64


def hybrid(family: str, model_type: str, **changes: object) -> Json:
    """Four layers, of which the third attends: a stage may have no cache at all."""
    config = tiny(
        family,
        model_type=model_type,
        num_hidden_layers=4,
        layer_types=["linear_attention"] * 2 + ["full_attention", "linear_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=16,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    )
    del config["rope_theta"]
    return config | changes


_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
_LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1.0 + pair / 10 for pair in range(6)],
    "long_factor": [1.1 + pair * pair for pair in range(6)],
}

MODERN = {
    "mixtral": Shape(tiny("Mixtral", num_local_experts=4, intermediate_size=80)),
    "qwen3-moe": Shape(
        tiny("Qwen3Moe", model_type="qwen3_moe", head_dim=32, norm_topk_prob=True, **_EXPERTS)
        | {"mlp_only_layers": [1], "torch_dtype": "bfloat16"}
    ),
    "qwen3-5": Shape(hybrid("Qwen3_5", "qwen3_5_text")),
    "qwen3-5-moe": Shape(
        hybrid("Qwen3_5Moe", "qwen3_5_moe_text", shared_expert_intermediate_size=64, **_EXPERTS)
    ),
    "gemma3": Shape(
        tiny(
            "Gemma3",
            model_type="gemma3_text",
            head_dim=32,
            query_pre_attn_scalar=24,
            sliding_window=SLIDING_WINDOW,
            sliding_window_pattern=2,
            rope_theta=1000000.0,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
            tie_word_embeddings=True,
        )
    ),
    "phi3": Shape(tiny("Phi3", sliding_window=SLIDING_WINDOW, pad_token_id=None)),
    "phi3-long": Shape(
        tiny(
            "Phi3",
            partial_rotary_factor=0.75,
            original_max_position_embeddings=_ORIGINAL_POSITIONS,
            rope_scaling=_LONG_ROPE,
            pad_token_id=None,
        )
    ),
}
