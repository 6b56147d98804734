"""The tiny models that are converted, with only those settings that a GGUF file records."""

from dataclasses import dataclass, field

from reference.modern.shapes import MODERN
from reference.recent.shapes import CONFIGS, QWEN3_VL_MOE
from reference.shapes import SLIDING_WINDOW, TINY, Json


@dataclass(frozen=True)
class Conversion:
    config: Json
    # For the converter, and for `llama-quantize`.
    options: list[str] = field(default_factory=list)
    quantize_options: list[str] = field(default_factory=list)
    # The model of `reference.recent` whose tensors it has.
    base: str | None = None


def families(width: int, layers: int) -> dict[str, Conversion]:
    """K types need a width of 256, and fall back to others below it."""
    sizes: Json = {
        "vocab_size": 272,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "torch_dtype": "bfloat16",
    }
    shapes = {name: shape.config | sizes for name, shape in (TINY | MODERN).items()}
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    # The output of linear attention has a depth of 256 at any width, and blocks that span heads.
    hybrid = {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_value_heads": 4,
        "linear_value_head_dim": 64,
    }
    pairs = range(3 * width // 32)
    long_rope = {
        "type": "longrope",
        "short_factor": [1.0 + pair / 10 for pair in pairs],
        "long_factor": [1.1 + pair * pair for pair in pairs],
    }
    metas_rope = shapes["llama-llama3-rope"]["rope_scaling"] | {
        "original_max_position_embeddings": 8192
    }
    gemma = {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6, "num_hidden_layers": 6}
    gpt2 = {"vocab_size": 272, "n_embd": width, "n_head": 4, "n_layer": layers, "n_ctx": 512}
    sparse_hybrid = shapes["qwen3-5-moe"] | hybrid | experts
    plain = ["llama", "llama-tied", "llama-llama3-rope", "llama-yarn-rope", "llama-linear-rope"]
    configs = {name: shapes[name] for name in [*plain, "llama-biases", "qwen2", "qwen3"]} | {
        "llama3": shapes["llama-llama3-rope"] | {"rope_scaling": metas_rope},
        "mistral": shapes["mistral"] | {"sliding_window": None, "head_dim": 32},
        "mixtral": shapes["mixtral"] | {"num_local_experts": 3},
        "qwen3-moe": shapes["qwen3-moe"] | experts | {"mlp_only_layers": []},
        "qwen3-5": shapes["qwen3-5"] | hybrid,
        "qwen3-5-moe": sparse_hybrid,
        "gemma3": shapes["gemma3"] | gemma | {"sliding_window": SLIDING_WINDOW},
        "phi3": shapes["phi3"] | {"original_max_position_embeddings": 512},
        "phi3-long": shapes["phi3-long"] | {"rope_scaling": long_rope},
        "gpt2": TINY["gpt2"].config | gpt2 | {"torch_dtype": "bfloat16"},
    }
    return {name: Conversion(config) for name, config in configs.items()} | {
        "llama-fused": Conversion(shapes["llama-biases"], ["--fuse-qkv"]),
        "qwen3-5-moe-fused": Conversion(sparse_hybrid, ["--fuse-qkv", "--fuse-gate-up-exps"]),
    }


def recent_families(width: int) -> dict[str, Conversion]:
    """Text models have two layers, which are of both kinds in Gemma 4 and Qwen3-Next."""
    sizes: Json = {
        "vocab_size": 272,
        "hidden_size": width,
        "intermediate_size": width,
        "moe_intermediate_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
    }
    gemma = {
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 0,
        "num_experts": 4,
    }
    yarn = CONFIGS["ministral3"]["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 0.5}
    changes: dict[str, Json] = {
        "gpt-oss": {"num_local_experts": 4},
        "gemma4-moe": gemma,
        "qwen3-next": {
            "layer_types": ["linear_attention", "full_attention"],
            "mlp_only_layers": [],
            "num_experts": 4,
            "shared_expert_intermediate_size": width,
        },
        "glm4-moe": {"n_routed_experts": 6, "n_group": 3, "num_nextn_predict_layers": 1},
        "ministral3": {"rope_parameters": yarn},
    }
    configs = {name: CONFIGS[name] | sizes | own for name, own in changes.items()}
    # A file cannot say that some layers have no experts.
    sparse = QWEN3_VL_MOE.config["text_config"] | {"mlp_only_layers": []}
    configs["qwen3-vl-moe"] = QWEN3_VL_MOE.config | {"text_config": sparse}
    hybrid = Conversion(configs["qwen3-next"], ["--no-mtp"], base="qwen3-next")
    return {name: Conversion(config, base=name) for name, config in configs.items()} | {
        "mistral3": Conversion(CONFIGS["mistral3"], base="mistral3"),
        "qwen3-next": hybrid,
        "qwen3-next-joined": hybrid,
        "gemma4-moe": Conversion(configs["gemma4-moe"], base="gemma4"),
        "gemma4": Conversion(configs["gemma4-moe"] | {"enable_moe_block": False}, base="gemma4"),
    }


def every_type() -> Conversion:
    """A Llama with a matrix of every type: K types where the depth is 256, and others at 32."""
    sizes = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = families(256, 3)["llama-tied"].config | sizes | {"head_dim": 16}
    deep = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "F16", "BF16"]
    shallow = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"]
    options = ["--token-embedding-type", "Q3_K"]
    for kinds, parts in [
        (deep, ["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"]),
        (shallow, ["attn_output", "ffn_down"]),
    ]:
        names = [f"blk.{layer}.{part}" for layer in range(3) for part in parts]
        for index, name in enumerate(names):
            options += ["--tensor-type", f"{name}={kinds[index % len(kinds)]}"]
    return Conversion(config, quantize_options=options)
