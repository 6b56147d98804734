"""The configurations of the random models."""

from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

# The tokenizer's special tokens follow its 256 bytes.
PAD, START, END, STOP = range(256, 260)

SLIDING_WINDOW = 40


@dataclass(frozen=True)
class Shape:
    config: Json
    generation: Json = field(default_factory=dict)
    adds_start_token: bool = False

    @property
    def has_tp_plan(self) -> bool:
        return bool(self.config["model_type"] != "gpt2")

    @property
    def tied(self) -> bool:
        return bool(self.config["tie_word_embeddings"])


def tiny(family: str, **changes: object) -> Json:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "vocab_size": 320,
        "hidden_size": 128,
        "intermediate_size": 208,
        "num_hidden_layers": 3,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 512,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "bos_token_id": START,
        "eos_token_id": END,
        **changes,
    }


_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

_GPT2 = {
    "architectures": ["GPT2LMHeadModel"],
    "model_type": "gpt2",
    "vocab_size": 320,
    "n_embd": 128,
    "n_layer": 3,
    "n_head": 8,
    "n_positions": 512,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
    "torch_dtype": "float32",
    "bos_token_id": START,
    "eos_token_id": END,
}

# With sixteen letters and three end tokens left to choose from, every rule soon matters.
_LETTERS = list(range(ord("a"), ord("q")))
_END_TOKENS = [END, STOP, ord(".")]
TOKEN_RULES: Json = {
    "suppress_tokens": [token for token in range(320) if token not in _LETTERS + _END_TOKENS],
    "begin_suppress_tokens": _LETTERS[:12],
    "bad_words_ids": [
        [_LETTERS[3]],
        *([a, b] for a in _LETTERS for b in _LETTERS if (a + b) % 5 == 0),
    ],
    "no_repeat_ngram_size": 2,
    "min_new_tokens": 10,
    "forced_eos_token_id": END,
    "eos_token_id": _END_TOKENS,
}

TINY = {
    "llama": Shape(tiny("Llama")),
    "llama-tied": Shape(tiny("Llama", tie_word_embeddings=True)),
    "llama-llama3-rope": Shape(
        tiny("Llama", rope_theta=500000.0, rope_scaling=_LLAMA3_ROPE), adds_start_token=True
    ),
    "llama-yarn-rope": Shape(tiny("Llama", rope_scaling=_YARN_ROPE)),
    "llama-linear-rope": Shape(tiny("Llama", rope_scaling={"type": "linear", "factor": 3.0})),
    "llama-biases": Shape(tiny("Llama", attention_bias=True, mlp_bias=True)),
    "llama-ungrouped": Shape(tiny("Llama", num_key_value_heads=8, torch_dtype="float16")),
    "llama-token-rules": Shape(tiny("Llama"), {**TOKEN_RULES, "pad_token_id": PAD}),
    "mistral": Shape(tiny("Mistral", sliding_window=SLIDING_WINDOW)),
    "qwen2": Shape(tiny("Qwen2", use_sliding_window=False, sliding_window=SLIDING_WINDOW)),
    "qwen2-sliding": Shape(
        tiny("Qwen2", use_sliding_window=True, sliding_window=SLIDING_WINDOW, max_window_layers=1)
    ),
    "qwen3": Shape(tiny("Qwen3", head_dim=32, rms_norm_eps=1e-6, torch_dtype="bfloat16")),
    "gpt2": Shape(_GPT2),
}

QWEN3_8B = "qwen3-8b"
_QWEN3_8B = tiny(
    "Qwen3",
    vocab_size=151936,
    hidden_size=4096,
    intermediate_size=12288,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=40960,
    rms_norm_eps=1e-6,
    rope_theta=1000000.0,
    torch_dtype="bfloat16",
)

QWEN3_1_7B = "qwen3-1-7b"
_QWEN3_1_7B = _QWEN3_8B | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "tie_word_embeddings": True,
}

# Four layers of Qwen3.5-27B, with a small vocabulary.
HYBRID_LAYERS = "qwen3-5-27b-layers"
_HYBRID_LAYERS = tiny(
    "Qwen3_5",
    model_type="qwen3_5_text",
    vocab_size=4096,
    hidden_size=5120,
    intermediate_size=17408,
    num_hidden_layers=4,
    layer_types=["linear_attention"] * 3 + ["full_attention"],
    num_attention_heads=24,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=48,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    partial_rotary_factor=0.25,
    max_position_embeddings=4096,
    torch_dtype="bfloat16",
)

# For timing CPU ranks: 140 million weights, of which the head has 3%.
SMALL = "small"
_SMALL = tiny(
    "Llama",
    vocab_size=4096,
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=12,
    num_attention_heads=16,
    num_key_value_heads=4,
    max_position_embeddings=2048,
)

# Qwen3-8B's attention, in a model that is quick to write and to load.
REAL_HEADS = "real-heads"
_REAL_HEADS = _QWEN3_8B | {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
}

SHAPES = {
    **TINY,
    SMALL: Shape(_SMALL),
    QWEN3_8B: Shape(_QWEN3_8B),
    QWEN3_1_7B: Shape(_QWEN3_1_7B),
    HYBRID_LAYERS: Shape(_HYBRID_LAYERS),
    REAL_HEADS: Shape(_REAL_HEADS),
}
