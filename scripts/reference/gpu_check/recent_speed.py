"""Decode speed of gpt-oss and Gemma 4 in their published sizes, with random weights."""

import json

from reference import processes
from reference.files import write_json
from reference.gpu_check.harness import Harness
from reference.gpu_check.speed import against_target, rate_of
from reference.recent.shapes import CONFIGS
from reference.shapes import Json

# What is left out has transformers' default, which is gpt-oss-120b's.
GPT_OSS_120B: Json = {
    "model_type": "gpt_oss",
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
}
_GEMMA4: Json = {
    "model_type": "gemma4_text",
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
}
_GEMMA4_31B: Json = {
    "hidden_size": 5376,
    "intermediate_size": 21_504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
}
_GEMMA4_26B: Json = {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
# Each has a tiny model for rehearsals, and the least share of the bandwidth limit.
MODELS: dict[str, tuple[Json, str, float]] = {
    "gpt-oss-20b": (
        GPT_OSS_120B | {"num_hidden_layers": 24, "num_local_experts": 32},
        "gpt-oss",
        0.5,
    ),
    "gemma-4-31b": (_GEMMA4 | _GEMMA4_31B, "gemma4", 0.78),
    "gemma-4-26b-a4b": (_GEMMA4 | _GEMMA4_26B, "gemma4-moe", 0),
}


def _decode(harness: Harness, name: str) -> str:
    config, tiny, share = MODELS[name]
    folder, is_rehearsal = harness.scratch / "recent-speed" / name, harness.device == "cpu"
    write_json(folder / "config.json", CONFIGS[tiny] if is_rehearsal else config)
    prompt, new = (16, 8) if is_rehearsal else (512, 128)
    arguments: processes.Command = ["bench", "decode", "--model", folder, "--json", "--ranks", 1]
    arguments = [*arguments, "--numerics", "invariant", "--dtype", "bfloat16"]
    arguments = [*arguments, "--prompt-tokens", prompt, "--new-tokens", new]
    process = harness.product.start(arguments, harness.logs / f"recent-speed-{name}")
    processes.wait([process], harness.timeout)
    figures = harness.figures.setdefault("recent-speed", {})[name] = json.loads(process.stdout())
    detail = f"{rate_of(figures)}; prefill {figures['prefill_ms']:.0f} ms"
    return against_target(harness, figures["share_of_floor"] >= share, detail)


def run(harness: Harness) -> None:
    for name in filter(harness.wants, MODELS):
        harness.check(f"recent-speed: {name}", _decode, harness, name)
